import subprocess

import pytest

from support.host import IN_LAB, SCALE
from support.server import Server
from support.targets import TARGETS, Account


def pytest_addoption(parser):
    parser.addoption(
        "--target", action="append", choices=TARGETS, help="repeat for more (default: container)"
    )


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    names = metafunc.config.getoption("target") or ["container"]
    if only := metafunc.definition.get_closest_marker("only"):
        names = [name for name in names if name in only.args]
    elif IN_LAB and not metafunc.definition.get_closest_marker("core"):
        names = [name for name in names if not TARGETS[name].rootless]
    if IN_LAB and metafunc.definition.get_closest_marker("native"):
        names = []
    metafunc.parametrize("target", names, indirect=True, scope="session")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Groups the tests by target, so that each server starts once, and drops those that have none."""

    def target_of(item):
        return item.callspec.params.get("target") if hasattr(item, "callspec") else None

    kept = [item for item in items if "target" not in item.fixturenames or target_of(item) in list(TARGETS)]
    items[:] = sorted(kept, key=lambda item: target_of(item) or "")


@pytest.fixture(scope="session")
def target(request):
    return TARGETS[request.param]


@pytest.fixture(scope="session")
def server(target):
    with Server(target, "--pool", "2") as server:
        yield server


@pytest.fixture
def account(target):
    account = Account(target)
    yield account
    account.close()


@pytest.fixture
def flashpan(account):
    """Runs the command line."""

    def run(*args, stdin="", **env):
        return subprocess.run(
            account.command(*args),
            env=account.env(**env),
            input=stdin,
            capture_output=True,
            text=isinstance(stdin, str),
            timeout=300 * SCALE,
        )

    return run
