#!/usr/bin/env python3
"""Check that time and memory grow no faster than the work, at ten times the prompt or the clients.

Each run has a daemon of its own. Memory is the peak that the daemon and its worker add to what they
hold at rest, without mapped files, and may grow as the tokens do. Time may grow as the
multiply-adds do, each kind weighed by the machine's rate for it. Those of attention grow with the
square of the prompt.

    cargo build --release && $(tests/setup python) benches/scaling.py smol-Q8_0.gguf
"""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from daemon import Daemon, add_daemon_arguments, positive
from speed.limits import Limits, measure_limits
from speed.ours import pilotlight
from speed.table import markdown
from speed.turns import ratios, with_spread
from speed.work import Work, generation_work, prompt_work

FACTOR = 10
CLIENT_PROMPT = 64
CLIENT_TOKENS = 32
COLUMNS = ["Load", "Measure", "Usual", "Ten times", "Growth", "Growth of the work", "Verdict"]


@dataclass(frozen=True)
class Load:
    clients: int
    prompt: int
    tokens: int  # after the one that the prompt yields

    @property
    def held(self) -> int:
        return self.clients * (self.prompt + self.tokens)


@dataclass(frozen=True)
class Cost:
    seconds: float
    mebibytes: float
    work: Work


def mebibytes(daemon: Daemon, field: str) -> float:
    """A field of proc_pid_status(5), less the mapped files, for the daemon and its worker."""
    total = 0
    for pid in (daemon.process.pid, daemon.worker()):
        sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
        total += int(sizes[field]) - int(sizes["RssFile"])
    return total / 1024


def run(load: Load, options: argparse.Namespace) -> Cost:
    with pilotlight(options.model, options) as ours:
        for pid in (ours.daemon.process.pid, ours.daemon.worker()):
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak of loading
        at_rest = mebibytes(ours.daemon, "VmRSS")
        answers = ours.at_once(load.clients, load.prompt, load.tokens)
        seconds = max(each.ended for each in answers) - min(each.sent for each in answers)
        work = prompt_work(ours.model, load.prompt)
        work += generation_work(ours.model, load.tokens, load.prompt)
        return Cost(seconds, mebibytes(ours.daemon, "VmHWM") - at_rest, work * load.clients)


def cells(measure: str, small: list[float], large: list[float], allowed: float) -> list[str]:
    growth = ratios(large, small)
    verdict = "Met" if median(growth) <= allowed else "**Missed**"
    sizes = [f"{median(values):,.2f}" for values in (small, large)]
    return [measure, *sizes, with_spread(growth, ".1f"), f"{allowed:.1f}", verdict]


def grow(
    usual: Load, tenfold: Load, limits: Limits, options: argparse.Namespace
) -> list[list[str]]:
    rounds = [(run(usual, options), run(tenfold, options)) for _ in range(options.rounds)]
    small, large = zip(*rounds, strict=True)
    less, more = (
        limits.multiplying_seconds(work) or work.int8 + work.floats
        for work in (small[0].work, large[0].work)
    )
    seconds = [[cost.seconds for cost in costs] for costs in (small, large)]
    memory = [[cost.mebibytes for cost in costs] for costs in (small, large)]
    return [
        cells("Seconds", seconds[0], seconds[1], more / less),
        cells("MiB", memory[0], memory[1], tenfold.held / usual.held),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompt", type=positive, default=512, help="the usual prompt's tokens")
    parser.add_argument("--clients", type=positive, default=4, help="the usual number")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seed", type=int, default=0)
    add_daemon_arguments(parser)
    options = parser.parse_args()

    with pilotlight(options.model, options) as ours:
        cpu = ours.daemon.cpu()
        limits = measure_limits(options.model, cpu["threads"], cpu["kernels"])
    prompt, clients = options.prompt, options.clients
    loads = {
        f"A prompt of {prompt:,} tokens": [Load(1, prompt * times, 0) for times in (1, FACTOR)],
        f"{clients} clients, each with {CLIENT_PROMPT} tokens in and {1 + CLIENT_TOKENS} out": [
            Load(clients * times, CLIENT_PROMPT, CLIENT_TOKENS) for times in (1, FACTOR)
        ],
    }
    rows = [
        [title, *row]
        for title, (usual, tenfold) in loads.items()
        for row in grow(usual, tenfold, limits, options)
    ]
    print(f"`{options.model.stem}`, {options.rounds} rounds, on {cpu['threads']} threads\n")
    print(markdown(COLUMNS, rows))


if __name__ == "__main__":
    main()
