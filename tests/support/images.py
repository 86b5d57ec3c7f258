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
    """Returns an entry for `tar`: a regular file unless `kind` says otherwise."""
    info = tarfile.TarInfo(name)
    content = content.encode() if isinstance(content, str) else content
    info.type = kind
    info.mode = mode
    info.uid = owner
    info.gid = owner
    info.size = len(content)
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
    """Returns the bytes of a tar archive with these entries."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for info, content in members:
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


@functools.cache
def busybox():
    """Returns a layer that is a whole root, with no Python, no C library and no accounts."""
    names = subprocess.run(["busybox", "--list"], capture_output=True, text=True).stdout.split()
    links = [symlink(f"bin/{name}", "busybox") for name in names if name != "busybox"]
    return tar(member("bin/busybox", find_program("busybox").read_bytes(), mode=0o755), *links)


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Blobs(dict):
    """The blobs of OCI images, by digest."""

    def add(self, kind, data, **fields):
        """Stores bytes or JSON, and returns the descriptor."""
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self[digest(data)] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data), **fields}

    def image(self, *layers, compression="+gzip", architecture=ARCHITECTURE, diff_ids=None, **settings):
        """Stores an image with these layers and settings, and returns its manifest's descriptor."""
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
        """Stores an index of these images, and returns its descriptor."""
        index = {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": images}
        return self.add("index.v1+json", index)

    def layout(self, *entries):
        """Returns the files of an OCI layout whose index has these entries, by name."""
        return {
            "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
            "index.json": json.dumps({"schemaVersion": 2, "manifests": entries}).encode(),
            **{f"blobs/{name.replace(':', '/')}": data for name, data in self.items()},
        }


def archive(files):
    """Returns a tar archive of files, which are given by name."""
    return tar(*(member(name, data) for name, data in files.items()))


def oci_archive(*layers, **settings):
    """Returns an OCI layout with one image, as a tar archive."""
    blobs = Blobs()
    return archive(blobs.layout(blobs.image(*layers, **settings)))


def write(top, files):
    """Writes files, which are given by name, below `top`, and returns `top`."""
    for name, data in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return top


class Images:
    """A client for `flashpan image`, and for runs on the images that it makes."""

    def __init__(self, flashpan, account):
        self.flashpan = flashpan
        self.account = account
        self.dir = account.make_dir("images")

    def attempt(self, *args, **env):
        """Runs `flashpan image ARGS`, and returns the finished process."""
        return self.flashpan("image", *map(str, args), **env)

    def do(self, *args, **env):
        """Runs a command as `attempt` does, which must succeed."""
        ran = self.attempt(*args, **env)
        assert ran.returncode == 0, ran.stderr
        return ran

    def refusal(self, *args, **env):
        """Returns the message of a command that must fail, and must leave no name and no tree."""
        before = self.names(), self.trees()
        ran = self.attempt(*args, **env)
        assert (ran.returncode, ran.stdout, (self.names(), self.trees())) == (125, "", before), ran.stderr
        return ran.stderr

    def file(self, data, name="image.tar"):
        """Writes a file that Flashpan can read, and returns its path."""
        return write(self.dir, {name: data}) / name

    def add(self, name, *layers, **settings):
        """Imports BusyBox with these layers on top, and returns the digest."""
        path = self.file(oci_archive(busybox(), *layers, compression="", **settings))
        return self.do("import", path, "--name", name).stdout.split()[1]

    def building(self, dockerfile, *args, name="built", files=None):
        """Writes a build context, and returns the arguments that build it."""
        context = write(self.dir / "context", {"Dockerfile": dockerfile, **(files or {})})
        limits = ["--tier", self.account.target.tier, "--memory-mib", "150", "--no-indexes"]
        return ["build", context, "--name", name, *limits, *args]

    def sh(self, image, code, *args):
        """Returns the output of a shell script that must succeed on this image."""
        tier = self.account.target.tier
        ran = self.flashpan(
            "run", "--tier", tier, "--image", image, "-l", "sh", "--timeout", "300", "-c", code, *args
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def names(self):
        """Returns the digest of each image that is not shipped, by name."""
        listed = json.loads(self.do("list", "--json").stdout)["images"]
        return {image["name"]: image["digest"] for image in listed if not image["shipped"]}

    def trees(self, section="images"):
        """Returns the entries in one section of the cache."""
        return {path for path in self.account.cache.glob(f"v1/{section}/*") if path.is_dir()}

    def tree(self, name):
        """Returns the directory that holds an image's files."""
        [entry] = [path for path in self.trees() if path.name.startswith(self.names()[name][7:19])]
        return entry / "tree"

    def blobs(self):
        """Returns the digests of the blobs in the home."""
        return {f"sha256:{path.name}" for path in self.account.home.glob("images/blobs/sha256/*")}
