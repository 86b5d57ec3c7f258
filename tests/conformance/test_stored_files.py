"""Storing a container keeps its files exactly, however odd they are."""

import pytest

from support.sandboxes import Box

pytestmark = [pytest.mark.only("container", "container-rootless", "container-bare"), pytest.mark.native]

MAKE = r"""
import os, socket
os.makedirs("tree/.wh.dir")
os.chdir("tree")
for name in b".wh.dir/.wh.", b".wh..wh..opq", b"\x01wh.a", b"\xff\n", b"x" * 255, b"/dev/shm/kept", b"first":
    with open(name, "wb") as file:
        file.write(name)
with open("sparse", "wb") as file:
    file.seek(1 << 39)
    file.write(b"middle")
    file.truncate(1 << 40)
os.symlink("../../../../../../etc/passwd", "climbs")
os.mkfifo("fifo")
socket.socket(socket.AF_UNIX).bind("socket")
for name in "first", "fifo", "climbs":
    os.link(name, f".wh.dir/{name}", follow_symlinks=False)
for name in "first", ".wh.dir":
    os.setxattr(name, b"user.\xff=", b"a\nb")
os.chmod("first", 0o4751)
os.chmod(".wh.dir", 0o1500)
os.utime("sparse", ns=(1, -1_500_000_001))
for _ in range(300):
    os.mkdir("d" * 20)
    os.chdir("d" * 20)
os.link("/home/user/tree/first", "deep")
"""

DESCRIBE = r"""
import os, stat
for top in "tree", "/dev/shm":
    for _, dirs, files, fd in os.fwalk(top):
        dirs.sort()
        for name in sorted(dirs + files):
            s = os.stat(name, dir_fd=fd, follow_symlinks=False)
            print(ascii(name), s.st_mode, s.st_uid, s.st_gid, s.st_nlink, s.st_mtime_ns, s.st_blocks)
            if stat.S_ISLNK(s.st_mode):
                print(os.readlink(name, dir_fd=fd))
            elif stat.S_ISREG(s.st_mode) or stat.S_ISDIR(s.st_mode):
                file = os.open(name, os.O_RDONLY, dir_fd=fd)
                print(ascii([(key, os.getxattr(file, key)) for key in os.listxattr(file)]))
                if stat.S_ISREG(s.st_mode):
                    print(s.st_size, os.pread(file, 9, 0), os.pread(file, 9, 1 << 39))
                os.close(file)
"""


def store_and_restore(box):
    box.pause(memory=False)
    assert not box.resume()


def test_every_kind_of_file_comes_back_with_its_exact_time(server):
    with Box(server, limits={"disk_mib": 8}) as box:
        box.transfer("make.py", MAKE.encode())
        box.transfer("describe.py", DESCRIBE.encode())
        before = box.sh("python3 make.py; python3 describe.py")
        assert all(text in before for text in ("'deep'", "'kept'", "'socket'", "b'middle", "-1500000001"))
        store_and_restore(box)
        assert box.sh("python3 describe.py") == before


def test_what_was_removed_from_the_image_stays_removed(server):
    with Box(server) as box:
        as_owner = {"user": "root"} if box.about["root"] else {}
        change = "set -e; cd /etc; rm -r debian_version issue apt skel; mkdir issue apt; touch apt/new skel"
        look = "cd /etc; ls -A apt issue; stat -c '%n %F %y' apt skel; ls debian_version 2>&1; true"
        box.sh(change, **as_owner)
        before = box.sh(look)
        store_and_restore(box)
        assert box.sh(look) == before


def test_git_finds_a_restored_tree_clean_and_a_newer_file_stays_newer(server):
    with Box(server) as box:
        box.sh("""set -e; git init -q work; cd work; echo a >source; echo b >target
touch -d @1000.2 target; touch -d @1000.7 source
git add .; git -c user.name=a -c user.email=a commit -qm a""")
        store_and_restore(box)
        assert box.sh("cd work; git status --short; [[ source -nt target ]] && echo stale") == "stale\n"


def test_a_full_disk_is_restored_and_is_still_full(server):
    with Box(server, limits={"disk_mib": 4}) as box:
        before = box.sh("head -c 5M /dev/urandom >fill; md5sum fill")
        store_and_restore(box)
        assert box.sh("md5sum fill") == before
        assert "No space" in box.run("head -c 100K /dev/urandom >more").stderr
