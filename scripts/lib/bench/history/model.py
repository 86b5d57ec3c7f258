"""This module states what Flashpan promises about a long-lived sandbox, as a function for each event.

Each function returns the states that the event may leave. A caller who got no answer cannot tell whether its
request took effect, so a history keeps a set of possible states, which each observation narrows. An empty
set is a broken promise.
"""

from dataclasses import dataclass, replace
from typing import Literal

Status = Literal["running", "paused", "gone"]
# The version that each of a sandbox's files holds. Version 0 means that the file does not exist.
Files = tuple[int, ...]


@dataclass(frozen=True)
class State:
    """A `State` is everything about one sandbox that decides what its owner will see."""

    status: Status
    files: Files = ()
    # These are the files of the stored copy, if there is one.
    stored: Files | None = None
    pauses_at_timeout: bool = False
    # This is the status that the sandbox comes back with if it falls back to its stored copy.
    stored_status: Status = "paused"


GONE = State("gone")


def written(state: State, index: int, version: int) -> set[State]:
    """Replaces one file whole, and leaves the stored copy as it is."""
    return {replace(state, files=(*state.files[:index], version, *state.files[index + 1 :]))}


def paused(state: State) -> set[State]:
    """Stores the files. A sandbox that has been paused once is paused again at its timeout."""
    return {State("paused", state.files, state.files, pauses_at_timeout=True)}


def resumed(state: State) -> set[State]:
    """Keeps the stored copy."""
    return {replace(state, status="running")}


def timed_out(state: State) -> set[State]:
    """Pauses the sandbox or ends it, by its own lifecycle."""
    return paused(state) if state.pauses_at_timeout else {GONE}


def deleted(_: State) -> set[State]:
    """Ends the sandbox for good."""
    return {GONE}


def stopped(state: State) -> set[State]:
    """Stores a running sandbox, which is running again after the restart, with its own lifecycle."""
    return {
        replace(state, stored=state.files, stored_status="running") if state.status == "running" else state
    }


def crashed(state: State) -> set[State]:
    """Loses only what a running sandbox wrote since it was last stored."""
    if state.status != "running":
        return {state}
    if state.stored is None:
        return {GONE}
    return {replace(state, status=state.stored_status, files=state.stored)}
