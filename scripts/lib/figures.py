"""Timing work, and printing a figure beside its target."""

import time
from collections.abc import Callable


def timed(work: Callable[[], object]) -> float:
    """In milliseconds."""
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def report(
    name: str, value: float, unit: str, target: float | None, details: list[str], bound: str = "most"
) -> None:
    verdict = ""
    if target is not None:
        is_met = value <= target if bound == "most" else value >= target
        verdict = f" (target at {bound} {target}: {'met' if is_met else 'MISSED'})"
    print(f"{name}: {value:.3g} {unit}{verdict}")
    for detail in details:
        print(f"    {detail}", flush=True)
