#!/usr/bin/env python3
"""Kill the worker again and again under load, and measure what the clients notice.

Waves of streaming requests run on one daemon undisturbed, and then on another while its worker is
killed at random moments of the prompts and the answers. In the last wave the worker is stopped
instead. The run fails unless every answer is byte for byte the undisturbed one.

The stall of a kill is the gap between the deltas around it, less the part of the step that was
lost and one undisturbed step, in the stream that fared worst.

    cargo build --release && $(tests/setup python) benches/recovery.py big-Q4_K_M.gguf
"""

import argparse
import random
import signal
import time
from bisect import bisect
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

from daemon import BenchmarkError, Daemon, Event, add_daemon_arguments, positive, serve

ANSWER_TOKENS = 96
KILLS_IN_A_WAVE = 5
# A client cannot see a prompt's slices commit, and three deaths without a commit would rightly get
# a request taken for their cause.
KILLS_IN_PROMPTS = 2
# Deltas between two kills in answers, so that each kill has gaps of its own.
SPACING = 4

ROOMS = ["attic", "bathroom", "cellar", "garage", "hall", "kitchen", "porch", "study"]


def make_prompt(rng: random.Random) -> str:
    readings = [
        f"At {rng.randrange(24)}:00 the {rng.choice(ROOMS)} was at {rng.randrange(5, 30)} degrees."
        for _ in range(rng.randrange(4, 16))
    ]
    return " ".join([*readings, "Write a long story about the people who live in this house."])


@dataclass
class Stream:
    arrivals: list[float] = field(default_factory=list)
    text: str = ""

    def read(self, daemon: Daemon, prompt: str) -> Event:
        request = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0}
        for event in daemon.events(request | {"stream": True, "ignore_eos": True}):
            if event["event"] == "delta":
                self.arrivals.append(time.perf_counter())
                self.text += event["text"]
        if self.text != event["text"]:
            raise BenchmarkError(f"The deltas say {self.text!r}, and done says {event['text']!r}.")
        return event

    def gap_around(self, moment: float) -> tuple[float, float] | None:
        """A step that was done before the kill may arrive after it; the next gap is then longer."""
        after = bisect(self.arrivals, moment)
        gaps = pairwise(self.arrivals[after - 1 : after + 2]) if after else []
        return max(gaps, key=lambda gap: gap[1] - gap[0], default=None)


class Wave:
    """Requests that start together."""

    def __init__(self, daemon: Daemon, prompts: list[str]) -> None:
        self.daemon = daemon
        self.start = time.perf_counter()
        self.streams = [Stream() for _ in prompts]
        pool = ThreadPoolExecutor(len(prompts))
        self.ends: list[Future[Event]] = [
            pool.submit(stream.read, daemon, prompt)
            for stream, prompt in zip(self.streams, prompts, strict=True)
        ]
        pool.shutdown(wait=False)

    def progress(self) -> int:
        """Deltas in the stream that has the fewest."""
        return min(len(stream.arrivals) for stream in self.streams)

    def wait_for_deltas(self, count: int) -> None:
        def reached() -> bool:
            if all(end.done() for end in self.ends):
                self.finish()
                raise BenchmarkError("The answers ended too soon to disturb. Use a slower model.")
            return self.progress() >= count

        self.daemon.wait_for(f"each stream had {count} deltas", reached, seconds=600)

    def finish(self) -> list[Event]:
        return [end.result() for end in self.ends]

    def prompts_end(self) -> float:
        return max(stream.arrivals[0] for stream in self.streams)

    def step(self) -> float:
        """The median time of a step with no prompt in it."""
        return median(
            end - start
            for stream in self.streams
            for start, end in pairwise(stream.arrivals)
            if start >= self.prompts_end()
        )


@dataclass(frozen=True)
class Stall:
    gap: float
    beyond_steps: float


def stall_at(moment: float, wave: Wave, step: float) -> Stall:
    gaps = [gap for stream in wave.streams if (gap := stream.gap_around(moment))]
    if not gaps:
        raise BenchmarkError("A kill came after the answers had ended. Use a slower model.")
    stalls = [Stall(end - start, end - max(start, moment) - step) for start, end in gaps]
    return max(stalls, key=lambda stall: stall.beyond_steps)


def kill_during(wave: Wave, calm: Wave, kills: int, rng: random.Random) -> list[float]:
    """Kills the worker at moments drawn from the undisturbed wave's timing, and returns them."""
    daemon, moments = wave.daemon, []
    worker = daemon.worker()

    def kill() -> None:
        nonlocal worker
        daemon.signal_worker(worker, signal.SIGKILL)
        moments.append(time.perf_counter())
        worker = daemon.worker(other_than=worker)

    in_prompts = min(KILLS_IN_PROMPTS, kills // 2)
    for _ in range(in_prompts):
        time.sleep(rng.uniform(0.1, 0.9) * (calm.prompts_end() - calm.start) / in_prompts)
        kill()
    for target in sorted(rng.sample(range(calm.progress() * 2 // 3), kills - in_prompts)):
        wave.wait_for_deltas(max(target, wave.progress() + SPACING))
        time.sleep(rng.random() * calm.step())
        kill()
    return moments


def stop_during(wave: Wave) -> float:
    """Stops the worker in mid-answer, and returns the seconds until another is ready."""
    wave.wait_for_deltas(SPACING)
    worker = wave.daemon.worker()
    wave.daemon.signal_worker(worker, signal.SIGSTOP)
    start = time.perf_counter()
    wave.daemon.worker(other_than=worker)
    return time.perf_counter() - start


def check_answers(wave: Wave, calm: Wave) -> None:
    if not any(done["recoveries"] for done in wave.finish()):
        raise BenchmarkError("No request reports a recovery, so this wave was not disturbed.")
    for stream, expected in zip(wave.streams, calm.streams, strict=True):
        if stream.text != expected.text:
            raise BenchmarkError(f"An answer changed from\n{expected.text!r}\nto\n{stream.text!r}")


def print_times(name: str, seconds: list[float]) -> None:
    times = [1000 * value for value in seconds]
    each = " ".join(f"{value:.0f}" for value in times)
    print(f"  {name:<8}median {median(times):.0f} ms, worst {max(times):.0f} ms ({each})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--kills", type=positive, default=20)
    parser.add_argument("--requests", type=positive, default=4, help="how many run at once")
    parser.add_argument("--seed", type=int, default=0)
    add_daemon_arguments(parser)
    options = parser.parse_args()

    rng = random.Random(options.seed)
    kills = [min(KILLS_IN_A_WAVE, left) for left in range(options.kills, 0, -KILLS_IN_A_WAVE)]
    prompts = [[make_prompt(rng) for _ in range(options.requests)] for _ in range(len(kills) + 1)]

    calm = []
    with serve(options.model, options) as daemon:
        for group in prompts:
            calm.append(Wave(daemon, group))
            calm[-1].finish()
    step = median(wave.step() for wave in calm)
    print(f"{options.model.stem}: a step of {options.requests} requests takes {1000 * step:.0f} ms")

    stalls = []
    with serve(options.model, options) as daemon:
        for number, count in enumerate(kills):
            wave = Wave(daemon, prompts[number])
            moments = kill_during(wave, calm[number], count, rng)
            check_answers(wave, calm[number])
            in_answers = [moment for moment in moments if moment > wave.prompts_end()]
            stalls += [stall_at(moment, wave, calm[number].step()) for moment in in_answers]
        print(
            f"{options.kills} kills, {options.kills - len(stalls)} in prompts and {len(stalls)} in "
            f"answers: all {len(kills) * options.requests} answers are the undisturbed ones"
        )
        print_times("stall", [stall.beyond_steps for stall in stalls])
        print_times("raw gap", [stall.gap for stall in stalls])

        wave = Wave(daemon, prompts[-1])
        seconds = stop_during(wave)
        check_answers(wave, calm[-1])
        print(f"A stopped worker was replaced in {seconds:.1f} s, and no answer changed")


if __name__ == "__main__":
    main()
