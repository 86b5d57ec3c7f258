"""Finding the programs that `scripts/test` unpacks under target/ instead of installing them."""

import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

from .host import REPO

# scripts/lib/common.sh makes a directory here for each package, and puts their programs in bin/.
UNPACKED = REPO / "target/unpacked"
# Flashpan runs these packages' programs itself, as `nobody` or under a subordinate uid.
RUN_BY_OTHER_USERS = ("runc", "runsc", "e2fsprogs")


def find_program(name):
    """Returns the path of a program on PATH."""
    path = shutil.which(name)
    assert path, f"{name} is missing; scripts/test provides it"
    return Path(path)


def is_open_to_all(directory):
    """Returns whether any user can enter the directory."""
    directory = directory.resolve()
    return all(path.stat().st_mode & stat.S_IXOTH for path in (directory, *directory.parents))


def copy_for_other_users(destination):
    """Copies the packages that other users run, and their entries in bin/."""
    destination.chmod(0o755)
    (destination / "bin").mkdir()
    (destination / "bin").chmod(0o755)
    for package in RUN_BY_OTHER_USERS:
        if not (UNPACKED / package).exists():
            continue
        shutil.copytree(UNPACKED / package, destination / package, symlinks=True)
        for entry in (UNPACKED / "bin").iterdir():
            if any((UNPACKED / package).glob(f"**/*bin/{entry.name}")):
                shutil.copy(entry, destination / "bin", follow_symlinks=False)


@contextlib.contextmanager
def unpacked_tools_on_path():
    """Puts the unpacked programs on PATH, in a way that also works for the other users that tests become."""
    directories = [UNPACKED / "bin", os.environ["PATH"], "/usr/sbin", "/sbin"]
    with contextlib.ExitStack() as stack:
        # A checkout in a home directory is usually closed to other users.
        if UNPACKED.exists() and not is_open_to_all(UNPACKED):
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flashpan-tools-")))
            copy_for_other_users(copy)
            directories.insert(0, copy / "bin")
        stack.callback(os.environ.update, PATH=os.environ["PATH"])
        os.environ["PATH"] = os.pathsep.join(map(str, directories))
        yield
