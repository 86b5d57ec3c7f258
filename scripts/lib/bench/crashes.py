"""This module kills a server a thousand times, in a history that is checked against a model."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .figures import Figure
from .history.host import open_host
from .history.steps import History
from .server import FLASHPAN

KILLS = 1000
SEED = 1
# This many kills follow each round of all the other steps.
KILLS_PER_ROUND = 4


def kills() -> Iterator[Figure]:
    """Counts the kills that lost nothing. The first broken promise ends the measurement with its history."""
    with tempfile.TemporaryDirectory() as work:
        home = Path(work, "home")
        home.mkdir()
        env = {**os.environ, "FLASHPAN_HOME": str(home)}
        with open_host("container", lambda *args: [FLASHPAN, *args], env, Path(work)) as host:
            history = History(host, SEED)
            while history.counts["kill"] < KILLS:
                history.play_round()
                history.play_kills(KILLS_PER_ROUND)
            history.read_everything_back()
    yield Figure(
        "kills that broke no promise",
        history.counts["kill"],
        "kills",
        at_least=KILLS,
        amounts=dict(sorted(history.counts.items())),
        amount_unit="steps",
    )
