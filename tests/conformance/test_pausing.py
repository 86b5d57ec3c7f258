"""Pausing, resuming, snapshots and forks."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.host import IN_LAB, IS_REDUCED_LAB, descendants, read, stat_fields, wait_until
from support.sandboxes import Box, finish
from support.server import Server
from support.targets import Account

pytestmark = pytest.mark.needs("own wall")

COUNTER = "n=0; while read -r; do echo $((n += 1)) >count; done"


@pytest.fixture
def account(target):
    # The lab's temporary files are in memory, on another file system than the cache.
    account = Account(target, beside_cache=IN_LAB)
    yield account
    account.close()


@pytest.fixture
def reflinks(account):
    """Moves the cache to a file system that has them, where one is known."""
    if IN_LAB:
        account.cache = Path("/xfs")
    return IN_LAB


@pytest.fixture
def serve(target, account):
    """Starts one server after another on the same home."""
    return lambda **env: Server(target, "--pool", "0", account=account, **env)


def count(box, pid, expected):
    """The count is in the memory of a process that must still be running."""
    assert box.call("SendInput", process={"pid": pid}, input={"stdin": "Cg=="}).status == 200
    wait_until(lambda: box.transfer("count")[1] == b"%d\n" % expected)


def change_record(server, box, change):
    path = server.account.home / "sandboxes" / box.id / "sandbox.json"
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def test_a_sandbox_keeps_what_its_tier_can_through_pauses_and_a_restart(serve, target):
    with serve() as server:
        box = Box(server)
        pid = box.background(COUNTER)
        count(box, pid, 1)
        box.transfer("a", b"A")
        box.pause()
        assert (box.info()["state"], box.transfer("a")[0], box.control("/pause").status) == (
            "paused",
            502,
            409,
        )
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(lambda _: box.resume(), range(2))) == [True, True]
        count(box, pid, 2)
        box.sh("printf B >b; ln b link; chmod 604 b")
        box.pause()
    with serve() as box.server:
        assert box.resume() == (target.tier == "vm")
        if target.tier == "vm":
            count(box, pid, 3)
            # What a newer Firecracker or another processor would find.
            box.pause()
            change_record(box.server, box, lambda stored: stored["kept"].update(lineage="another host"))
            assert not box.resume()
        assert box.call("List").json == {"processes": []}
        assert box.sh("cat a b; stat -c ' %a %h %U' link") == "AB 604 2 user\n"
        events = [record["event"] for record in box.server.records() if record.get("sandbox") == box.id]
        assert [event for event in events if event != "command"][:5] == ["create", *["pause", "resume"] * 2]


@pytest.mark.only("vm")
def test_forks_share_their_memory_and_the_original_never_notices(serve, reflinks):
    with serve() as server, Box(server) as box:
        pid = box.background(COUNTER)
        count(box, pid, 1)
        # This is more output than the agent may have in flight, and each fork prints what is left of it.
        last = 80_000 if IS_REDUCED_LAB else 300_000
        with box.start(f"seq {last}; read -r; echo last") as events:
            waiting = next(events)["event"]["start"]["pid"]
            forks = box.fork(count=2)
            box.call("SendInput", process={"pid": waiting}, input={"stdin": "Cg=="})
            assert finish(events).stdout.split() == [*map(str, range(1, last + 1)), "last"]
        for each in (box, *forks):
            count(each, pid, 2)
        seen = [
            each.sh("echo $E2B_SANDBOX_ID; head -c 16 /dev/urandom | md5sum").split()[:2]
            for each in (box, *forks)
        ]
        assert [id for id, _ in seen] == [each.id for each in (box, *forks)] and len(
            {noise for _, noise in seen}
        ) == 3
        # The pages that a guest gives back cut its mapping into many.
        inodes = {
            process: line.split()[4]
            for process in descendants(server.process.pid)
            for line in read(f"/proc/{process}/maps").splitlines()
            if "/memory" in line
        }
        files = list(inodes.values())
        assert sorted(map(files.count, set(files))) == [1, 2]

        # Where there are reflinks, a second snapshot holds only what has changed since the first.
        box.sh("head -c 2M /dev/urandom | tee /dev/shm/noise | md5sum >sum")
        used = shutil.disk_usage(server.account.cache).used
        [later] = box.fork()
        count(later, pid, 3)
        later.sh("md5sum </dev/shm/noise | cmp - sum")
        assert not reflinks or shutil.disk_usage(server.account.cache).used - used < 64 << 20


@pytest.mark.native
@pytest.mark.per_tier
def test_a_snapshot_is_a_template_until_it_is_deleted(serve, target):
    with serve() as server, Box(server, envVars={"A": "kept"}) as box:
        box.sh("echo saved >file; rm .bashrc")
        snapshot = box.control("/snapshots", name="mine").json["snapshotID"]
        box.sh("echo later >file")
        with Box(server, templateID="mine", envVars={"B": "new"}) as copy:
            assert copy.sh("cat file; ls .bashrc 2>/dev/null; echo $A $B") == "saved\nkept new\n"
        assert server.request({"templateID": snapshot, "memoryMB": 512}, path="/sandboxes").status == 400
        assert [server.request(method="DELETE", path=f"/templates/{snapshot}").status for _ in range(2)] == [
            204,
            404,
        ]
        assert server.request({"templateID": "mine"}, path="/sandboxes").json["error_code"] == "unknown_image"


@pytest.mark.only("container")
def test_a_container_is_frozen_and_refuses_what_it_cannot_keep(serve, images):
    images.add("small")
    with serve() as server, Box(server, templateID="small") as box:
        box.background("echo ready >ready; while :; do :; done # spinning")

        def spinners():
            return [
                pid for pid in descendants(server.process.pid) if "spinning" in read(f"/proc/{pid}/cmdline")
            ]

        def is_running():
            ticks = stat_fields(spinner)[11]
            time.sleep(0.3)
            return stat_fields(spinner)[11] != ticks

        [spinner] = wait_until(spinners)
        refused = [box.control("/fork"), box.control("/snapshots", memory=True)]
        assert [answer.json["error_code"] for answer in refused] == ["cannot_keep"] * 2
        [fork] = box.fork(memory=False)
        assert (fork.transfer("ready")[1], fork.about["memoryKept"]) == (b"ready\n", False)
        wait_until(is_running)
        box.pause()
        assert not is_running()
        box.resume()
        wait_until(is_running)


@pytest.mark.only("container")
@pytest.mark.native
@pytest.mark.fast
def test_a_paused_sandbox_outlives_its_image_and_belongs_to_its_key(serve, images):
    images.add("small")
    with serve() as server:
        box = Box(server, templateID="small")
        box.sh("echo mine >file")
        box.pause()
    images.do("remove", "small")
    with serve(FLASHPAN_API_KEY="another") as box.server:
        assert box.server.get("/v2/sandboxes").json == []
        assert [box.control("/connect").status, box.control("", method="DELETE").status] == [404, 404]
    with serve() as box.server:
        change_record(box.server, box, lambda stored: stored.update(version=1000))
        assert "newer Flashpan" in box.control("/connect").json["message"]
        change_record(box.server, box, lambda stored: stored.update(version=1))
        assert (box.resume(), box.sh("cat file")) == (False, "mine\n")
        box.pause()
        assert box.control("/paused-retention", method="PUT", pausedRetentionSeconds=0).status == 204
        wait_until(lambda: not list((box.server.account.home / "sandboxes").iterdir()))


@pytest.mark.only("container")
@pytest.mark.native
def test_a_retention_that_another_server_has_lifted_deletes_nothing(serve, images):
    images.add("small")
    with serve() as server:
        kept, lost = (Box(server, templateID="small", pausedRetentionSeconds=2) for _ in range(2))
        kept.pause(memory=False)
        change_record(server, kept, lambda stored: stored["record"]["lifecycle"].update(retention=None))
        lost.pause(memory=False)
        wait_until(lambda: lost.info().get("code") == 404)
        assert kept.info()["expiresAt"] is None
