"""The scripts leave the host's packages and services alone. Here apt is a stand-in that changes nothing."""

import os
import re
import shutil
import subprocess

import pytest

from support.host import REPO

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(
        not shutil.which("dpkg-deb"), reason="the scripts get packages only where there is dpkg"
    ),
]

# Add a package only if installing it starts no service, loads no profile and replaces no other package.
SAFE_TO_INSTALL = {
    *("bc", "binutils", "bison", "flex", "g++", "gcc", "libc6-dev", "libelf-dev", "make", "xz-utils"),
    *("ca-certificates", "curl", "git", "iproute2", "jq", "mmdebstrap", "openssl", "uidmap", "util-linux"),
    *("nodejs", "python3", "python3-venv"),
}

APT_GET = """#!/bin/sh
echo "$*" >>"$HOME/apt.log"
case " $* " in
*" --simulate "*) printf 'Remv docker-ce [1]\\nInst greeter (1 Debian:12 [all])\\n' ;;
*" download greeter=1 "*) cp "$HOME/greeter.deb" . ;;
esac
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def shell(tmp_path):
    """A function that runs a line after common.sh, and returns its output and apt's calls."""
    (tmp_path / "scripts/lib").mkdir(parents=True)
    shutil.copy(REPO / "scripts/lib/common.sh", tmp_path / "scripts/lib")
    write_program(tmp_path / "bin/apt-get", APT_GET)
    write_program(tmp_path / "bin/sudo", '#!/bin/sh\nexec "$@"\n')

    def run(line):
        (tmp_path / "apt.log").write_text("")
        env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
        command = ["bash", "-euo", "pipefail", "-c", f". scripts/lib/common.sh; {line}"]
        output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
        return output, (tmp_path / "apt.log").read_text().splitlines()

    return run


def test_only_harmless_packages_are_ever_installed():
    scripts = [
        path for path in (REPO / "scripts").rglob("*") if path.is_file() and path.suffix in ("", ".sh")
    ]
    lists = [line for path in scripts for line in re.findall(r"(?m)^ *need_packages (.*)", path.read_text())]
    assert set(" ".join(lists).split()) == SAFE_TO_INSTALL


def test_an_installation_may_remove_nothing(shell):
    _, [update, install] = shell("need_packages dpkg greeter")
    assert update.endswith("update") and install.endswith(" greeter")
    assert "--no-remove" in install.split() and "dpkg" not in install.split()


def test_a_tool_is_unpacked_once_and_its_package_runs_nothing(shell, tmp_path):
    package = tmp_path / "package"
    write_program(package / "usr/lib/greeter/main", "#!/bin/sh\necho hello\n")
    write_program(package / "DEBIAN/postinst", f"#!/bin/sh\ntouch {tmp_path}/started\n")
    (package / "DEBIAN").chmod(0o755)
    (package / "DEBIAN/control").write_text("Package: greeter\nVersion: 1\nArchitecture: all\n")
    (package / "usr/sbin").mkdir()
    (package / "usr/sbin/greet").symlink_to("/usr/lib/greeter/main")
    subprocess.run(
        ["dpkg-deb", "--build", package, tmp_path / "greeter.deb"], check=True, capture_output=True
    )

    output, calls = shell("need_programs greeter greet; greet")
    assert output == "hello\n" and not (tmp_path / "started").exists()
    assert all("--simulate" in call for call in calls if " install " in call)
    assert shell("need_programs greeter greet; greet") == ("hello\n", [])


@pytest.mark.parametrize("args", [["quick"], ["fast", "fast"], [""]])
def test_unknown_arguments_get_the_usage(args):
    ran = subprocess.run([REPO / "scripts/test", *args], capture_output=True, text=True, timeout=10)
    assert (ran.returncode, ran.stderr) == (125, "test: usage: scripts/test [fast]\n")
