"""A long-lived sandbox against a model of its states, under seeded calls, some of them at once."""

import itertools
import random

import pytest

from support.host import SCALE
from support.images import member, tar
from support.sandboxes import Box
from support.server import Server, at_once

# For each state and call, the status and the state after it.
MODEL = {
    "running": {
        "pause": (204, "paused"),
        "connect": (200, "running"),
        "timeout": (204, "running"),
        "snapshots": (201, "running"),
        "kill": (204, "gone"),
    },
    "paused": {
        "pause": (409, "paused"),
        "connect": (201, "running"),
        "timeout": (409, "paused"),
        "snapshots": (409, "paused"),
        "kill": (204, "gone"),
    },
    "gone": dict.fromkeys(["pause", "connect", "timeout", "snapshots", "kill"], (404, "gone")),
}
WEIGHTS = [4, 4, 1, 1, 0.5]


def call(box, name):
    if name == "kill":
        return box.control("", method="DELETE").status
    return box.control(
        f"/{name}", **({"timeout": 300 * SCALE} if name in ("connect", "timeout") else {})
    ).status


def explains(state, order, after):
    """Whether the calls, taken one by one in this order, give these statuses and this state."""
    for name, status in order:
        expected, state = MODEL[state][name]
        if status != expected:
            return False
    return state == after


@pytest.mark.only("container", "vm")
@pytest.mark.native
def test_any_calls_act_as_if_in_some_order_and_no_file_is_lost(target, account, images):
    images.add("small", tar(member("marker")))
    with Server(target, "--pool", "0", account=account) as server:
        for seed in range(8):
            chance, state, written, was_paused = random.Random(seed), "running", b"first", False
            with Box(server, templateID="small") as box:
                box.transfer("/workspace/file", written)
                for step in range(10):
                    names = chance.choices(list(MODEL[state]), WEIGHTS, k=chance.randint(1, 3))
                    statuses = at_once(*(lambda name=name, box=box: call(box, name) for name in names))
                    after, calls = box.info().get("state", "gone"), list(zip(names, statuses, strict=True))
                    assert any(explains(state, order, after) for order in itertools.permutations(calls)), (
                        seed,
                        state,
                        calls,
                        after,
                    )
                    state = after
                    was_paused |= ("pause", 204) in calls
                    assert (account.home / "sandboxes" / box.id).exists() == (was_paused and state != "gone")
                    status, content = box.transfer("/workspace/file")
                    assert (status, content) == (200, written) if state == "running" else status == 502
                    if state == "running":
                        box.transfer("/workspace/file", written := f"{seed} {step}".encode())
