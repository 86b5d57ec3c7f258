"""`flashpan image import`: the formats, and layers that cannot be trusted."""

import gzip
import json
import lzma
import os
import subprocess
import tarfile

import pytest

from support.host import IS_ROOT
from support.images import (
    ARCHITECTURE,
    COMPRESS,
    Blobs,
    archive,
    busybox,
    digest,
    directory,
    hard_link,
    member,
    oci_archive,
    symlink,
    tar,
    write,
)
from support.targets import NOBODY

pytestmark = [pytest.mark.only("container", "container-rootless", "container-bare"), pytest.mark.native]
once = pytest.mark.only("container")

MARK = tar(member("mark", "here"))
NAME = "org.opencontainers.image.ref.name"


def docker_save():
    """As Docker wrote it before version 25, with a repeated layer as a link."""
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in (MARK, busybox(), MARK)]}
    settings = {"Env": None, "Labels": None, "Cmd": ["sh"]}
    config = json.dumps({"os": "linux", "architecture": ARCHITECTURE, "config": settings, "rootfs": rootfs})
    name = f"{digest(config.encode())[7:]}.json"
    layers = [f"{number}/layer.tar" for number in range(3)]
    manifest = [{"Config": name, "RepoTags": ["docker.io/library/app:1"], "Layers": layers}]
    parts = [member(layers[0], MARK), member(layers[1], busybox()), symlink(layers[2], "../0/layer.tar")]
    return tar(*parts, member(name, config), member("manifest.json", json.dumps(manifest)))


def layout():
    blobs = Blobs()
    index = blobs.index(blobs.image(MARK, architecture="s390x"), blobs.image(busybox(), MARK))
    return blobs.layout({**index, "annotations": {NAME: "1"}})


def root():
    """It has a `manifest.json` that is none of Docker's."""
    return MARK[:1024] + tar(member("manifest.json", "{}"))[:1024] + busybox()


FORMATS = {
    "docker save": ("saved.tar", docker_save, "app:1"),
    "docker save, compressed": ("saved.tgz", lambda: gzip.compress(docker_save(), 1), "app:1"),
    "OCI archive": ("app.tar", lambda: archive(layout()), "app:1"),
    "root": ("Root.tar", root, "root"),
    "root, zstd": ("root.tar.zst", lambda: COMPRESS["+zstd"](root()), "root"),
    "root, xz": ("root.tar.xz", lambda: lzma.compress(root(), preset=0), "root"),
}


@once
@pytest.mark.parametrize("case", FORMATS)
def test_each_kind_of_archive_is_recognised_and_named(images, case):
    file, make, name = FORMATS[case]
    images.do("import", images.file(make(), file))
    assert images.sh(name, "cat /mark") == "here"


@once
def test_a_layouts_directory_and_standard_input_are_read(images, flashpan):
    images.do("import", write(images.dir / "app", layout()))
    assert flashpan("image", "import", "-", "-t", "piped", stdin=gzip.compress(root(), 1)).returncode == 0
    assert [images.sh(name, "cat /mark") for name in ("app:1", "piped")] == ["here"] * 2


def test_an_image_with_no_python_no_libc_and_no_accounts_works(images, flashpan):
    images.add("bare")
    said = images.sh("bare", "id; pwd; touch a ~/b /tmp/c /var/tmp/d; echo $HOME; hostname -i")
    assert {"uid=1000(user)", "gid=1000(user)", "/workspace", "/home/user", "127.0.0.1"} <= set(said.split())
    ran = flashpan("run", "--image", "bare", "-c", "print(1)")
    assert (
        ran.returncode == 125
        and 'the image "bare" cannot run python, since there is no python3' in ran.stderr
    )


def test_whiteouts_remove_only_what_earlier_layers_left(images):
    lower = tar(*(member(name) for name in ["t/gone", "t/kept", "t/dir/old", "t/dir/sub/old", "t/was_dir/x"]))
    upper = tar(
        member("t/.wh.gone"),
        member("t/dir/sub/early"),
        member("t/dir/.wh..wh..opq"),
        member("t/dir/late"),
        member("t/same"),
        member("t/.wh.same"),
        member("t/was_dir"),
    )
    images.add("layered", lower, upper)
    found = images.sh("layered", "cd /t; find . ! -type d | sort").split()
    assert found == ["./dir/late", "./dir/sub/early", "./kept", "./same", "./was_dir"]


def test_owners_modes_times_hard_links_and_attributes_are_kept(images, target):
    attributes = {"SCHILY.xattr.user.colour": "red", "SCHILY.xattr.user.overlay.opaque": "y"}
    lower = tar(
        directory("d", mode=0o751, owner=33, mtime=5),
        member("d/file", "x", mode=0o4755, owner=42, mtime=1234567890, pax_headers=attributes),
        member("high", owner=65536),
    )
    images.add("kept", lower, tar(hard_link("second", "d/file")))
    said = images.sh("kept", "stat -c '%a %Y %h %u' /d/file /second; stat -c '%a %Y %u' /d; stat -c %u /high")
    owners = [42, 33, 65534] if target.equipped else [1000] * 3
    assert said == f"4755 1234567890 2 {owners[0]}\n" * 2 + f"751 5 {owners[1]}\n{owners[2]}\n"
    assert os.listxattr(images.tree("kept") / "d/file") == ["user.colour"]


@pytest.fixture
def canary(images):
    """In a directory that Flashpan's user and the image's root could both write to."""
    path = images.account.make_dir("outside") / "canary"
    path.write_text("safe")
    path.chmod(0o666)
    yield path
    assert (list(path.parent.iterdir()), path.read_text(), path.stat().st_nlink) == ([path], "safe", 1)


UP = "../" * 12
ESCAPES = {
    "path": lambda canary: member(f"{UP}{canary}", "hit"),
    "hard link": lambda canary: hard_link("link", f"{UP}{canary}"),
    "absolute hard link": lambda canary: hard_link("link", canary),
    "whiteout": lambda canary: member(f"{UP}{canary.parent}/.wh.canary"),
    "whiteout of the parent": lambda canary: member(".wh..."),
}


@pytest.mark.parametrize("case", ESCAPES)
def test_a_layer_that_reaches_out_is_refused_and_leaves_nothing(images, canary, case):
    path = images.file(oci_archive(MARK, tar(ESCAPES[case](canary))))
    assert "is refused" in images.refusal("import", path)
    assert images.blobs() == set()


def test_links_lead_only_into_the_image_and_devices_are_dropped(images, canary):
    links = [symlink("absolute", canary.parent), symlink("relative", f"{UP}{canary.parent}")]
    writes = [member("absolute/canary", "hit"), member("relative/canary", "hit")]
    layer = tar(*links, *writes, member("null", kind=tarfile.CHRTYPE, devmajor=1, devminor=3))
    ran = images.do("import", images.file(oci_archive(busybox(), layer)))
    assert (
        "links that leave the root were dropped" in ran.stderr and "device nodes were dropped" in ran.stderr
    )
    assert images.sh("image", f"cat {canary}; test ! -L /relative -a ! -e /null") == "hit"

    trusting = images.account.make_dir("trusting")
    with tarfile.open(images.file(layer, "layer.tar")) as plain:
        plain.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
        plain.extractall(trusting, plain.getmembers()[:3])
    assert canary.read_text() == "hit"
    canary.write_text("safe")


def test_links_in_place_of_what_sandboxes_mount_or_write_lead_nowhere(images, canary):
    dirs = ["dev", "proc", "run", "sys", "var", "home", "workspace", "usr"]
    files = ["etc/passwd", "etc/hosts", "etc/resolv.conf"]
    images.add(
        "linked",
        tar(*(symlink(name, canary.parent) for name in dirs), *(symlink(name, canary) for name in files)),
    )
    assert images.sh("linked", "touch /tmp/a ~/b c; cat /dev/null /proc/self/comm") == "cat\n"


@once
def test_a_decompression_bomb_is_refused_unless_its_size_is_named(images):
    bomb = oci_archive(tar(member("zeros", bytes(300 << 20))), compression="+zstd")
    assert len(bomb) < 100_000
    assert "decompression bomb" in images.refusal("import", images.file(bomb))
    assert images.blobs() == set()
    images.do("import", images.file(bomb), "--max-size-mib", "301")
    flood = tar(*(member(f"f{number}") for number in range(400)))
    assert "--max-size-mib" in images.refusal("import", images.file(flood), "--max-size-mib", "1")


BROKEN = {
    "empty": (lambda: b"", "no tar archive"),
    "text": (lambda: b"FROM base\n" * 100, "no tar archive"),
    "cut root": (lambda: busybox()[:9999], "the archive ends inside it"),
    "cut gzip": (lambda: gzip.compress(busybox(), 1)[:9999], "cannot be decompressed"),
    "cut docker save": (lambda: docker_save()[:20480], "incomplete"),
    "changed layer": (lambda: docker_save().replace(b"here", b"HERE"), "does not match"),
    "changed blob": (lambda: oci_archive(MARK, compression="").replace(b"here", b"HERE"), "does not match"),
    "missing layer": (lambda: oci_archive(MARK, diff_ids=[digest(MARK)] * 2), "different layers"),
    "another machine's": (lambda: oci_archive(MARK, architecture="s390x"), "linux/s390x"),
    "unknown user": (lambda: oci_archive(MARK, User="ghost"), 'no user "ghost"'),
    "wrong label": (lambda: oci_archive(MARK, Labels={"flashpan.memory_mib": "1g"}), "give a number"),
}


@once
@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_archive_is_refused_and_the_old_image_stays(images, case):
    make, cause = BROKEN[case]
    images.do("import", images.file(tar(member("old"))))
    blobs = images.blobs()
    assert cause in images.refusal("import", images.file(make()))
    assert images.blobs() == blobs


@once
@pytest.mark.skipif(not IS_ROOT, reason="only root can act as another user")
def test_extended_headers_are_read_by_their_lengths(images):
    name = "n" * 120
    layer = tar(member(name, "x", pax_headers={"SCHILY.xattr.user.note": "a\n\nb\n"}))
    blobs = Blobs()
    members = []
    for path, data in blobs.layout(blobs.image(busybox(), layer)).items():
        # As for 8 GiB or more: only the extended header has the size.
        info, _ = member(path, pax_headers={"size": str(len(data))})
        members += [info.tobuf(), data, bytes(-len(data) % 512)]
    images.do("import", images.file(b"".join(members)), "--name", "long")
    assert os.getxattr(images.tree("long") / name, "user.note") == b"a\n\nb\n"


@pytest.mark.only("container")
def test_a_setuid_file_in_the_store_is_out_of_other_users_reach(images):
    cache = images.account.make_dir("open-cache")
    (cache / "v1/images").mkdir(parents=True)
    images.do("import", images.file(tar(member("tool", mode=0o4755))), FLASHPAN_CACHE=str(cache))
    [tool] = cache.glob("v1/images/*/tree/tool")

    def is_reached():
        return (
            subprocess.run(["test", "-u", tool], user=NOBODY, group=NOBODY, extra_groups=[]).returncode == 0
        )

    assert not is_reached()
    (cache / "v1").chmod(0o755)
    assert is_reached()
