#!/usr/bin/env python3
"""Time the first token of a known voice prompt after a restart, against its cold time.

Both times run from the start of the process, so they include loading the model, and the warm one
includes reading the saved state. Then daemons are killed while they write that state.

    cargo build --release && benches/warm_start.py big-Q4_K_M.gguf
"""

import argparse
import os
import tempfile
import time
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median

from daemon import BenchmarkError, Daemon, Event, add_daemon_arguments, launch, positive, serve
from reuse import Request, made_up_turns

ANSWER = {"max_tokens": 16, "ignore_eos": True, "seed": 1}
TARGET = 0.05
KILLED_TOKENS = 400  # of each prompt whose writing is cut short


class Machine:
    """A model and a state folder, which outlast their daemons."""

    def __init__(self, options: argparse.Namespace, state: Path) -> None:
        self.options = options
        self.state = state

    def boot(self) -> AbstractContextManager[Daemon]:
        # The empty config keeps the user's own out of it.
        arguments: list[str | Path] = ["--config", os.devnull, "--state-dir", self.state]
        arguments += ["--model", self.options.model.resolve(), "--devices", "cpu"]
        return launch(arguments, self.options)

    def files(self, pattern: str) -> set[Path]:
        return set((self.state / "warm").glob(pattern))

    def drop_page_cache(self) -> None:
        for path in self.files("*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def restart(self, request: Request, cold: Event) -> tuple[float, Event]:
        """The seconds to the first token of an answer that must be the cold one."""
        start = time.perf_counter()
        with self.boot() as daemon:
            arrival, done = daemon.first_token(request)
            if done["text"] != cold["text"]:
                raise BenchmarkError(f"Cold it said {cold['text']!r}, and now {done['text']!r}.")
            if done["usage"]["cached"] < 0.95 * done["usage"]["prompt"]:
                raise BenchmarkError(f"The prompt was not restored: {done['usage']}.")
        return arrival - start, done

    def kill_while_writing(self, number: int) -> bool:
        """Whether the kill came before the prompt was wholly saved. Each comes a page later."""
        request = {"raw": [1000 + number, *range(1000, 1000 + KILLED_TOKENS)], "max_tokens": 1}
        with self.boot() as daemon:
            daemon.first_token(request)
            pieces, records = self.files("*.state"), self.files("*.prefix")
            daemon.ask(request)
            daemon.wait_for(
                "it wrote", lambda: len(self.files("*.state") - pieces) > number % 8, pause=0
            )
            daemon.process.kill()
            daemon.process.wait()
        return self.files("*.prefix") == records


def measure(machine: Machine, options: argparse.Namespace) -> None:
    with serve(options.model, options) as daemon:
        known, other = ({**turn, **ANSWER} for turn in made_up_turns(daemon))
        # So that the cold time does not include reading the weights from disk.
        daemon.ask({"prompt": "Hello", "max_tokens": 1})

    start = time.perf_counter()
    with machine.boot() as daemon:
        arrival, cold = daemon.first_token(known)
        running = daemon.ask(other)["timing"]["first_token_ms"]
    cold_seconds = arrival - start
    size = sum(path.stat().st_size for path in machine.files("*"))
    print(f"{options.model.stem}: {cold['usage']['prompt']:,} tokens, {size / 1e6:,.0f} MB on disk")
    print(f"  {'cold':<34}{cold_seconds * 1000:8,.0f} ms")
    print(f"  {'another command, with no restart':<34}{running:8,.0f} ms", flush=True)

    for title, from_disk in (("after a restart", False), ("with the copy read from disk", True)):
        times = []
        for _ in range(options.rounds):
            if from_disk:
                machine.drop_page_cache()
            seconds, done = machine.restart(known, cold)
            times.append(seconds)
        share = median(times) / cold_seconds
        print(
            f"  {title:<34}{median(times) * 1000:8,.0f} ms  {share:.1%} of cold "
            f"({'met' if share < TARGET else 'MISSED'}: under {TARGET:.0%}), "
            f"{done['usage']['cached']:,} cached, same bytes",
            flush=True,
        )

    torn = 0
    for number in range(options.kills):
        torn += machine.kill_while_writing(number)
        machine.restart(known, cold)
    print(
        f"  {options.kills} kills, {torn} of them in mid-write: after each the known prompt "
        "was restored, with the same bytes"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--kills", type=positive, default=5)
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("/var/tmp"),
        help="on the disk to measure; /tmp is often in memory",
    )
    add_daemon_arguments(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="pilotlight-bench-", dir=options.folder) as state:
        measure(Machine(options, Path(state)), options)


if __name__ == "__main__":
    main()
