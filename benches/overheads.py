#!/usr/bin/env python3
"""Measure what the way through the daemon adds to a token, and what a busy neighbour costs.

The round trip is seen from outside, in the kernel's accounts: it is the time in which the worker's
main thread, which computes, does not run. On a quiet machine that is from one step's answer to the
next step's order, so it includes sampling, but not the worker's own reading of the order and
writing of its answer. The neighbour is a process that spins on one core.

    cargo build --release && $(tests/setup python) benches/overheads.py smol-Q8_0.gguf
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from daemon import BenchmarkError, add_daemon_arguments, positive
from speed.ours import Pilotlight, pilotlight
from speed.table import markdown
from speed.turns import Measure, Side, alternate, ratios, with_spread

MOST_ROUND_TRIP = 0.03
PROMPT_TOKENS = 512
PARTS = ["The round trip", "Of that, the worker waits for a core", "The daemon's CPU time"]


def scheduled_seconds(task: Path) -> tuple[float, float]:
    """The time that a thread has run, and that it has waited for a core."""
    running, waiting, _ = map(int, (task / "schedstat").read_text().split())
    return running / 1e9, waiting / 1e9


def token_seconds(ours: Pilotlight, tokens: int) -> list[float]:
    """For a token: the time in all, and then that of each of PARTS."""
    worker = ours.daemon.worker()

    def accounts() -> tuple[float, float, float]:
        tasks = Path(f"/proc/{ours.daemon.process.pid}/task").iterdir()
        running, waiting = scheduled_seconds(Path(f"/proc/{worker}/task/{worker}"))
        if not running:
            raise BenchmarkError("This kernel keeps no scheduler statistics (CONFIG_SCHED_INFO).")
        return running, waiting, sum(scheduled_seconds(task)[0] for task in tasks)

    def answer(length: int) -> tuple[float, ...]:
        before = accounts()
        done = ours.run([], ours.fresh(1), length)
        running, waiting, daemon = (
            now - then for now, then in zip(accounts(), before, strict=True)
        )
        seconds = done.ended - done.sent
        return seconds, seconds - running, waiting, daemon

    # An answer of one token has all that a request costs only once.
    pairs = zip(answer(1 + tokens), answer(1), strict=True)
    return [(long - short) / tokens for long, short in pairs]


def report_round_trip(ours: Pilotlight, options: argparse.Namespace) -> None:
    rounds = [token_seconds(ours, options.tokens) for _ in range(options.rounds)]
    whole, *parts = zip(*rounds, strict=True)
    rows = [
        [title, f"{median(seconds) * 1e6:,.0f}", with_spread(ratios(seconds, whole), ".1%")]
        for title, seconds in zip(PARTS, parts, strict=True)
    ]
    verdict = "met" if median(ratios(parts[0], whole)) < MOST_ROUND_TRIP else "**missed**"
    print(markdown([f"Of a token's {median(whole) * 1e6:,.0f} µs", "µs", "Share"], rows))
    print(f"\nThe target for the round trip, under {MOST_ROUND_TRIP:.0%}, is {verdict}.\n")


@contextmanager
def neighbour(core: int) -> Iterator[None]:
    spin = f"import os\nos.sched_setaffinity(0, [{core}])\nprint(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise BenchmarkError(f"The neighbour could not start on core {core}.")
            yield
        finally:
            process.kill()


def report_neighbour(ours: Pilotlight, options: argparse.Namespace) -> None:
    threads = ours.daemon.cpu()["threads"]
    core = min(os.sched_getaffinity(ours.daemon.worker()))

    def disturbed(measure: Measure) -> float:
        with neighbour(core):
            return measure()

    rows = []
    for title, measure in (
        (f"Prompt of {PROMPT_TOKENS}", partial(ours.prompt, PROMPT_TOKENS)),
        ("Generation", partial(ours.generation, options.tokens)),
    ):
        sides = [Side("alone", measure, None), Side("disturbed", partial(disturbed, measure), None)]
        alone, beside = alternate(sides, options.rounds)
        rates = [f"{median(measured):,.1f}" for measured in (alone, beside)]
        rows.append([title, *rates, with_spread(ratios(beside, alone))])
    print(markdown(["Work", "Tokens a second", "With a busy neighbour", "Ratio"], rows))
    print(
        f"\nOf {threads} threads, losing half a core leaves {1 - 0.5 / threads:.2f}, "
        f"and a whole one {1 - 1 / threads:.2f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=positive, default=128, help="the tokens to generate")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seed", type=int, default=0)
    add_daemon_arguments(parser)
    options = parser.parse_args()
    with pilotlight(options.model, options) as ours:
        print(f"`{options.model.stem}`, {options.rounds} rounds\n")
        report_round_trip(ours, options)
        report_neighbour(ours, options)


if __name__ == "__main__":
    main()
