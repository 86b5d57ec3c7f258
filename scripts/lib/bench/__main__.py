"""This program runs the measurements of one part, and writes each figure as a line of JSON.

Usage: python3 -m bench PART [MEASUREMENT...]. A measurement's name is that of its function.
"""

import dataclasses
import json
import signal
import sys
from collections.abc import Callable, Iterator

from . import cluster, container, crashes, density, grading, grading_scale, neighbours, overload, soak, vm
from .figures import Figure
from .neighbour_ways import WAYS

PARTS: dict[str, list[Callable[[], Iterator[Figure]]]] = {
    "container": [
        container.pooled,
        container.sustained,
        container.cpu,
        container.receipts,
        container.preload,
    ],
    "eval": [
        grading.cases,
        grading.cpp,
        grading.humaneval,
        grading.rewards,
        grading_scale.tenfold,
        grading_scale.scale,
    ],
    "density": [density.containers],
    "overload": [overload.tenfold],
    "neighbours": [neighbours.measurement(way) for way in WAYS],
    "crashes": [crashes.kills],
    "soak": [soak.mixed],
    "cluster": [cluster.overhead, cluster.scaling],
    "vm": [vm.empty, vm.pooled, vm.fork, vm.memory, vm.freed, grading.cases_on_vm, grading.humaneval_on_vm],
}

# Exiting through an exception stops the servers on the way out.
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
part, *chosen = sys.argv[1:]
measurements = {measure.__name__: measure for measure in PARTS[part]}
if unknown := set(chosen) - set(measurements):
    sys.exit(f"{part} has no measurement {min(unknown)!r}; it has {', '.join(measurements)}")
for name in chosen or measurements:
    for figure in measurements[name]():
        print(json.dumps({**dataclasses.asdict(figure), "met": figure.met()}), flush=True)
