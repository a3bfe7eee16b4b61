"""Measurements that take turns, because a machine's speed drifts by more than they may differ."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from daemon import BenchmarkError

IDLE_SHARE = 0.05  # of one CPU: what a side that waits may use
SETTLING_SECONDS = 10

Measure = Callable[[], float]  # gives tokens a second
Clock = Callable[[], float]  # gives seconds


@dataclass(frozen=True)
class Side:
    name: str
    measure: Measure
    # The CPU time of the processes that compute for it. None if they end with each measurement.
    cpu_seconds: Clock | None


def run_alone(side: Side, sides: Sequence[Side]) -> float:
    """Measures one side, and proves that no other was spinning meanwhile."""
    clocks = {other.cpu_seconds for other in sides if other.cpu_seconds is not None}

    def others_seconds() -> float:
        return sum(clock() for clock in clocks if clock != side.cpu_seconds)

    deadline = time.monotonic() + SETTLING_SECONDS
    while True:
        earlier = others_seconds()
        time.sleep(0.1)
        if (before := others_seconds()) - earlier < 0.1 * IDLE_SHARE:
            break
        if time.monotonic() > deadline:
            raise BenchmarkError(f"The rivals of {side.name} do not fall idle.")
    start = time.perf_counter()
    rate = side.measure()
    seconds, used = time.perf_counter() - start, others_seconds() - before
    # The kernel counts CPU time in ticks of 10 ms, and each of two processes has two counts.
    if used > IDLE_SHARE * seconds + 0.04:
        raise BenchmarkError(
            f"While {side.name} ran for {seconds:.2f} s, rivals used {used:.2f} s."
        )
    return rate


def alternate(sides: Sequence[Side], rounds: int) -> list[list[float]]:
    """The rates of each side, which must be warm. Each round reverses the order."""
    rates: list[list[float]] = [[] for _ in sides]
    turns = list(zip(sides, rates, strict=True))
    for _ in range(rounds):
        for side, measured in turns:
            measured.append(run_alone(side, sides))
        turns.reverse()
    return rates


def ratios(rates: Sequence[float], others: Sequence[float]) -> list[float]:
    return [rate / other for rate, other in zip(rates, others, strict=True)]


def with_spread(values: Sequence[float], style: str = ".2f") -> str:
    """The median, and the range."""
    return f"{median(values):{style}} ({min(values):{style}}–{max(values):{style}})"
