"""The ways in which Flashpan can be run: a tier, and the user who runs it."""

import contextlib
import os
import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .host import BINARY, CACHE, IN_LAB, read, wait_until

NOBODY = 65534
# The first of the subordinate ids that own the files of root's images.
ROOTS_IDS = 1_900_000_000
CGROUPS = Path("/sys/fs/cgroup")
# Where `nobody` finds its cache. A snapshot is made again if its disk's path changes.
NOBODYS_CACHE = Path("/run/flashpan-test-cache")


# What each trait means, as the reason for a skipped test gives it.
TRAITS = {
    "image": "an image",
    "linux": "a real Linux kernel, which gVisor is not",
    "own wall": "a container or microVM that Flashpan makes itself",
}


@dataclass(frozen=True)
class Target:
    """A tier, together with the user who runs Flashpan and the OCI runtime, if there is one."""

    tier: str
    # Whether `nobody` runs Flashpan, rather than whoever runs the tests.
    rootless: bool = False
    # Whether a rootless Flashpan has subordinate ids and a delegated cgroup.
    equipped: bool = True
    runtime: str = ""

    @property
    def traits(self):
        """The keys of `TRAITS` that hold for this target. A test asks for them with the `needs` marker."""
        has = {
            "image": self.tier in ("container", "vm"),
            "linux": self.runtime != "runsc",
            "own wall": self.tier in ("container", "vm") and not self.runtime,
        }
        return {trait for trait, holds in has.items() if holds}


TARGETS = {
    "container": Target("container"),
    "container-rootless": Target("container", rootless=True),
    "container-bare": Target("container", rootless=True, equipped=False),
    "runc": Target("container", runtime="runc"),
    "runsc": Target("container", runtime="runsc"),
    "process": Target("process"),
    "process-bare": Target("process", rootless=True, equipped=False),
    "none": Target("none"),
    "vm": Target("vm"),
    "vm-rootless": Target("vm", rootless=True),
}


class Account:
    """A temporary home, and the commands that start Flashpan in it as a target's user.

    What has to change on the host for that, such as /etc/subuid, changes only in a mount namespace.
    """

    def __init__(self, target, beside_cache=False):
        self.target = target
        self.dir = Path(tempfile.mkdtemp(prefix="flashpan-test-", dir=CACHE if beside_cache else None))
        self.home = self.dir / "home"
        self.home.mkdir()
        self.cache = CACHE
        self.cgroups = []
        # A limit on Flashpan and all that it starts, as a unit's `MemoryMax` is.
        self.memory_mib = None
        if target.rootless:
            self.dir.chmod(0o755)
            os.chown(self.home, NOBODY, NOBODY)
            # Kept between runs, because building an image takes a minute.
            self.cache = CACHE / "tests" / ("equipped" if target.equipped else "bare")
            for path in (self.cache, self.cache / "v1"):
                path.mkdir(parents=True, exist_ok=True)
                os.chown(path, NOBODY, NOBODY)

    def make_dir(self, name):
        """Makes a directory that any user may write to, as the `process` tier needs when root runs it."""
        self.dir.chmod(0o755)
        (self.dir / name).mkdir()
        (self.dir / name).chmod(0o777)
        return self.dir / name

    def env(self, **more):
        """Returns Flashpan's environment, which has only a few of the caller's variables."""
        kept = (
            "PATH",
            "FLASHPAN_TIME_SCALE",
            "FLASHPAN_KERNEL",
            "FLASHPAN_FIRECRACKER",
            "FLASHPAN_DEBIAN_MIRROR",
        )
        env = {name: value for name, value in os.environ.items() if name in kept or "_proxy" in name.lower()}
        cache = NOBODYS_CACHE if self.target.rootless else self.cache
        return {**env, "FLASHPAN_HOME": str(self.home), "FLASHPAN_CACHE": str(cache), **more}

    def command(self, *args, config=""):
        """Returns a command that ends by executing `flashpan ARGS`, so that its pid is Flashpan's."""
        if self.target.runtime:
            config += f'\n[container]\nruntime = "{self.target.runtime}"\n'
        if config and args[0] in ("run", "serve", "doctor", "eval"):
            (self.dir / "config.toml").write_text(config)
            args = (args[0], "--config", str(self.dir / "config.toml"), *args[1:])
        steps = self._join_cgroups() if self.target.equipped else []
        if not self.target.rootless:
            return ["sh", "-ec", "\n".join([*steps, 'exec "$@"']), "sh", str(BINARY), *args]
        kvm = f"--groups={os.stat('/dev/kvm').st_gid}" if self.target.tier == "vm" else "--clear-groups"
        steps += [self._mount(), "cd /", f'exec setpriv --reuid={NOBODY} --regid={NOBODY} {kvm} "$@"']
        return ["unshare", "--mount", "sh", "-ec", "\n".join(steps), "sh", str(self.dir / "flashpan"), *args]

    def _mount(self):
        """Returns a shell command that gives `nobody` subordinate ids, the binary and a cache."""
        # A microVM needs root's kernel, and the lab is too slow to build anything, so these borrow root's.
        borrows = IN_LAB or self.target.tier == "vm"
        ids = self.dir / "subordinate-ids"
        ids.write_text(
            f"nobody:{ROOTS_IDS if borrows else 1_800_000_000}:65536\n" if self.target.equipped else ""
        )
        (self.dir / "flashpan").touch()
        NOBODYS_CACHE.mkdir(exist_ok=True)
        binds = [(ids, "/etc/subuid"), (ids, "/etc/subgid"), (BINARY, self.dir / "flashpan")]
        binds.append((self.cache, NOBODYS_CACHE))
        for section in ("shipped", "images", "disks", "kernels", "firecracker") if borrows else ():
            (self.cache / "v1" / section).mkdir(exist_ok=True)
            os.chown(self.cache / "v1" / section, NOBODY, NOBODY)
            for entry in (entry for entry in (CACHE / "v1" / section).glob("*") if not entry.suffix):
                (self.cache / "v1" / section / entry.name).mkdir(exist_ok=True)
                binds.append((entry, NOBODYS_CACHE / "v1" / section / entry.name))
        # A `mount` process for each would take seconds under emulation.
        lines = (
            " ".join(str(path).replace(" ", r"\040") for path in bind) + " none bind\n" for bind in binds
        )
        with tempfile.NamedTemporaryFile("w", prefix="fstab-", dir=self.dir, delete=False) as table:
            table.writelines(lines)
        return shlex.join(["mount", "--all", "--fstab", table.name])

    def _join_cgroups(self):
        """Makes cgroups as systemd's `Delegate=yes` does, and returns shell commands that join them."""
        made = [Path(tempfile.mkdtemp(prefix="test-", dir=parent)) for parent in delegable_cgroups()]
        self.cgroups += made
        for group in made:
            group.chmod(0o755)
            for name in ("memory.max", "memory.limit_in_bytes") if self.memory_mib else ():
                if (group / name).exists():
                    (group / name).write_text(str(self.memory_mib << 20))
            for path in (group, *group.iterdir()) if self.target.rootless else ():
                os.chown(path, NOBODY, NOBODY)
        return [f"echo 0 >{shlex.quote(str(group))}/cgroup.procs" for group in made]

    def close(self):
        """Removes the home and the cgroups, which fails if a process is left in one."""
        for group in self.cgroups:
            wait_until(lambda group=group: not read(group / "cgroup.procs"))
            group.rmdir()
        shutil.rmtree(self.dir)


def delegable_cgroups():
    """Returns those of this process's cgroups below which it may make others."""
    own = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own.update({name: CGROUPS / controllers / path.lstrip("/") for name in controllers.split(",")})
    if os.geteuid() != 0:
        return []
    if "memory" in own:
        return sorted({own[name] for name in ("memory", "pids", "cpu", "cpuacct")})
    with contextlib.suppress(OSError):
        (own[""] / "cgroup.subtree_control").write_text("+memory +pids +cpu")
        return [own[""]]
    return []
