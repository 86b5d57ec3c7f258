import re
import secrets
import subprocess

import pytest

from support.grading import Grader
from support.host import SCALE, THINNED
from support.images import Images
from support.server import Server
from support.targets import TARGETS, Account


def pytest_addoption(parser):
    parser.addoption(
        "--target", action="append", choices=TARGETS, help="repeat for more (default: container)"
    )


def pytest_ignore_collect(collection_path):
    """Under emulation, importing the files that are all `native` would take most of a minute."""
    if THINNED and collection_path.match("test_*.py"):
        marks = re.search(r"^pytestmark = (.*\n)(?: .*\n)*", collection_path.read_text(), re.MULTILINE)
        return (marks and "pytest.mark.native" in marks[0]) or None


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    names = metafunc.config.getoption("target") or ["container"]
    marker = metafunc.definition.get_closest_marker
    if only := marker("only"):
        names = [name for name in names if name in only.args]
    else:
        # With no wall, a test would have the run of the host.
        names = [name for name in names if name != "none" or marker("harmless")]
        if THINNED and not marker("core"):
            names = [name for name in names if name == "vm" or (name == "container" and marker("cgroup"))]
    if THINNED and marker("guest"):
        names = [name for name in names if name != "vm-rootless"]
    needed = {trait for marker in metafunc.definition.iter_markers("needs") for trait in marker.args}
    names = [name for name in names if needed <= TARGETS[name].traits]
    metafunc.parametrize("target", names, indirect=True, scope="session")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Groups the tests by target, so that each server starts once, and drops those that do not apply."""

    def target_of(item):
        return item.callspec.params.get("target") if hasattr(item, "callspec") else None

    kept = [item for item in items if "target" not in item.fixturenames or target_of(item) in list(TARGETS)]
    if THINNED:
        kept = [item for item in kept if not item.get_closest_marker("native")]
    items[:] = sorted(kept, key=lambda item: target_of(item) or "")


@pytest.fixture(scope="session")
def target(request):
    return TARGETS[request.param]


@pytest.fixture(scope="session")
def server(target):
    account = Account(target)
    config = f"""
ceilings.policy.filesystem.read_only = ["{account.dir}/readable"]
ceilings.policy.filesystem.read_write = ["{account.dir}/writable"]
output.redact = ['card-\\d+']
"""
    for root in ("readable", "writable"):
        account.make_dir(root)
    with Server(target, "--pool", "2", account=account, config=config) as server:
        yield server
    account.close()


@pytest.fixture
def share(server):
    """An empty directory that the server may share for writing."""
    return server.account.make_dir(f"writable/{secrets.token_hex(4)}")


@pytest.fixture
def account(target):
    account = Account(target)
    yield account
    account.close()


@pytest.fixture
def flashpan(account):
    """Runs the command line."""

    def run(*args, stdin="", config="", cwd=None, **env):
        return subprocess.run(
            account.command(*args, config=config),
            cwd=cwd,
            env=account.env(**env),
            input=stdin,
            capture_output=True,
            text=isinstance(stdin, str),
            timeout=300 * SCALE,
        )

    return run


@pytest.fixture
def images(flashpan, account):
    """The cache is shared, so whatever a test adds is removed after it."""
    images = Images(flashpan, account)
    yield images
    if names := images.names():
        images.do("remove", *names)


@pytest.fixture
def grader(flashpan, account):
    return Grader(flashpan, account)
