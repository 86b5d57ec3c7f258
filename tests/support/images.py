"""Making images by hand, in each format that Flashpan reads, and using them from the command line."""

import functools
import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile

from .tools import find_program

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OCI = "application/vnd.oci.image"
COMPRESS = {
    "": lambda data: data,
    "+gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "+zstd": lambda data: subprocess.run(["zstd", "-qc"], input=data, capture_output=True, check=True).stdout,
}


def member(name, content=b"", kind=tarfile.REGTYPE, mode=0o644, owner=0, **fields):
    info = tarfile.TarInfo(name)
    content = content.encode() if isinstance(content, str) else content
    info.type, info.mode, info.uid, info.gid, info.size = kind, mode, owner, owner, len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def directory(name, mode=0o755, **fields):
    return member(name, kind=tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target):
    return member(name, kind=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target):
    return member(name, kind=tarfile.LNKTYPE, linkname=str(target))


def tar(*members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for info, content in members:
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


@functools.cache
def busybox():
    """A whole root with no Python, no C library and no accounts."""
    names = subprocess.run(["busybox", "--list"], capture_output=True, text=True).stdout.split()
    links = [symlink(f"bin/{name}", "busybox") for name in names if name != "busybox"]
    return tar(member("bin/busybox", find_program("busybox").read_bytes(), mode=0o755), *links)


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Blobs(dict):
    """By digest."""

    def add(self, kind, data, **fields):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self[digest(data)] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data), **fields}

    def image(self, *layers, compression="+gzip", architecture=ARCHITECTURE, diff_ids=None, **settings):
        system = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": diff_ids or [digest(layer) for layer in layers]}
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": self.add("config.v1+json", {**system, "config": settings, "rootfs": rootfs}),
            "layers": [self.add(f"layer.v1.tar{compression}", COMPRESS[compression](one)) for one in layers],
        }
        return self.add("manifest.v1+json", manifest, platform=system)

    def index(self, *images):
        index = {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": images}
        return self.add("index.v1+json", index)

    def layout(self, *entries):
        """Its files, by name."""
        return {
            "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
            "index.json": json.dumps({"schemaVersion": 2, "manifests": entries}).encode(),
            **{f"blobs/{name.replace(':', '/')}": data for name, data in self.items()},
        }


def archive(files):
    return tar(*(member(name, data) for name, data in files.items()))


def oci_archive(*layers, **settings):
    blobs = Blobs()
    return archive(blobs.layout(blobs.image(*layers, **settings)))


def write(top, files):
    for name, data in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return top


class Images:
    """`flashpan image`, and runs on what it made."""

    def __init__(self, flashpan, account):
        self.flashpan, self.account = flashpan, account
        self.dir = account.make_dir("images")

    def attempt(self, *args, **env):
        return self.flashpan("image", *map(str, args), **env)

    def do(self, *args, **env):
        ran = self.attempt(*args, **env)
        assert ran.returncode == 0, ran.stderr
        return ran

    def refusal(self, *args, **env):
        """What a command that must fail says. It must leave no name and no tree."""
        before = self.names(), self.trees()
        ran = self.attempt(*args, **env)
        assert (ran.returncode, ran.stdout, (self.names(), self.trees())) == (125, "", before), ran.stderr
        return ran.stderr

    def file(self, data, name="image.tar"):
        return write(self.dir, {name: data}) / name

    def add(self, name, *layers, **settings):
        """Imports busybox with these layers on top, and returns the digest."""
        path = self.file(oci_archive(busybox(), *layers, compression="", **settings))
        return self.do("import", path, "--name", name).stdout.split()[1]

    def building(self, dockerfile, *args, name="built", files=None):
        """The arguments that build it."""
        context = write(self.dir / "context", {"Dockerfile": dockerfile, **(files or {})})
        limits = ["--tier", self.account.target.tier, "--memory-mib", "150", "--no-indexes"]
        return ["build", context, "--name", name, *limits, *args]

    def sh(self, image, code, *args):
        tier = self.account.target.tier
        ran = self.flashpan(
            "run", "--tier", tier, "--image", image, "-l", "sh", "--timeout", "300", "-c", code, *args
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def names(self):
        listed = json.loads(self.do("list", "--json").stdout)["images"]
        return {image["name"]: image["digest"] for image in listed if not image["shipped"]}

    def trees(self, shelf="images"):
        return {path for path in self.account.cache.glob(f"v1/{shelf}/*") if path.is_dir()}

    def tree(self, name):
        [entry] = [path for path in self.trees() if path.name.startswith(self.names()[name][7:19])]
        return entry / "tree"

    def blobs(self):
        return {f"sha256:{path.name}" for path in self.account.home.glob("images/blobs/sha256/*")}
