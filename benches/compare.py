#!/usr/bin/env python3
"""Compare Pilotlight's speed, through its socket, with that of a natively built llama.cpp.

The two take turns, because a machine's speed drifts by more than they may differ. llama.cpp runs
with flash attention on and off, and each measure is compared with whichever has the higher median.
Ratios are Pilotlight's rate over llama.cpp's.

    cargo build --release && $(tests/setup python) benches/compare.py big-Q4_K_M.gguf
"""

import argparse
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import llama_cpp

from daemon import BenchmarkError, Daemon, Event, add_daemon_arguments, positive, serve

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "reference"))
from llama_context import BATCH, Context, load_model, open_context

PROMPT_TOKENS = 512
GENERATED_TOKENS = 64  # timed ones, which follow the token that the prompt yields
IDLE_SHARE = 0.05  # of one CPU: what the side that waits may use

OURS = "Pilotlight"

# Takes a prompt, and returns tokens a second.
Measure = Callable[[list[int]], float]


class Pilotlight:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon

    def prompt(self, ids: list[int]) -> float:
        _, seconds = self.run(ids, 1)
        return len(ids) / seconds

    def generation(self, ids: list[int]) -> float:
        done, seconds = self.run(ids, 1 + GENERATED_TOKENS)
        # The daemon's own figure stands only as far as the client's clock bears it out.
        observed = GENERATED_TOKENS / (seconds - done["timing"]["first_token_ms"] / 1000)
        return float(min(observed, done["timing"]["tokens_per_second"]))

    def run(self, ids: list[int], tokens: int) -> tuple[Event, float]:
        request = {"raw": ids, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        start = time.perf_counter()
        done = self.daemon.ask(request)
        seconds = time.perf_counter() - start
        expected = {"prompt": len(ids), "cached": 0, "completion": tokens}
        if any(done["usage"][key] != count for key, count in expected.items()):
            raise BenchmarkError(f"The usage should be {expected}, and is {done['usage']}.")
        return done, seconds


def llama_prompt(context: Context) -> Measure:
    def measure(ids: list[int]) -> float:
        context.truncate(0)
        start = time.perf_counter()
        context.decode(ids).argmax()
        return len(ids) / (time.perf_counter() - start)

    return measure


def llama_generation(context: Context, history: list[int]) -> Measure:
    """The history is not timed and its length alone sets the cost, so it is computed once."""
    for start in range(0, len(history), BATCH):
        context.decode(history[start : start + BATCH])

    def measure(ids: list[int]) -> float:
        context.truncate(len(history))
        token = ids[-1]
        start = time.perf_counter()
        for _ in range(GENERATED_TOKENS):
            token = int(context.decode([token]).argmax())
        return GENERATED_TOKENS / (time.perf_counter() - start)

    return measure


class Prompts:
    """Random prompts, no two of which start alike: not one token can come from a cache."""

    def __init__(self, vocab_size: int, seed: int) -> None:
        self.rng = random.Random(seed)
        self.ids = range(vocab_size)
        self.firsts: Iterator[int] = iter(self.rng.sample(self.ids, vocab_size))

    def next(self, length: int) -> list[int]:
        return [next(self.firsts), *self.rng.choices(self.ids, k=length - 1)]


def run_alone(daemon: Daemon, side: str, measure: Measure, ids: list[int]) -> float:
    """Measures one side, and proves that the other was not spinning meanwhile."""
    other_cpu_seconds = time.process_time if side == OURS else daemon.cpu_seconds

    def other_sleeps() -> bool:
        before = other_cpu_seconds()
        time.sleep(0.25)
        return other_cpu_seconds() - before < 0.25 * IDLE_SHARE

    daemon.wait_for(f"the rival of {side} fell idle", other_sleeps, seconds=10)
    before, start = other_cpu_seconds(), time.perf_counter()
    rate = measure(ids)
    used, seconds = other_cpu_seconds() - before, time.perf_counter() - start
    # The kernel counts CPU time in ticks of 10 ms, and two processes may each gain one.
    if used > IDLE_SHARE * seconds + 0.02:
        raise BenchmarkError(f"While {side} ran for {seconds:.2f} s, its rival used {used:.2f} s.")
    return rate


def alternate(
    daemon: Daemon, sides: dict[str, Measure], prompts: list[list[int]]
) -> dict[str, list[float]]:
    """One round for each prompt. The first is a warm-up, and is not returned."""
    rates: dict[str, list[float]] = {side: [] for side in sides}
    order = list(sides)
    for ids in prompts:
        for side in order:
            rates[side].append(run_alone(daemon, side, sides[side], ids))
        order.reverse()
    return {side: measured[1:] for side, measured in rates.items()}


def report(title: str, rates: dict[str, list[float]]) -> None:
    rival = max((side for side in rates if side != OURS), key=lambda side: median(rates[side]))
    ratios = [ours / theirs for ours, theirs in zip(rates[OURS], rates[rival], strict=True)]
    print(f"  {title}")
    for side, measured in rates.items():
        print(f"    {side:<22}{median(measured):8.1f} tok/s{'  (the rival)' * (side == rival)}")
    rounds = " ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"    {'median ratio':<22}{median(ratios):8.2f}        (rounds: {rounds})", flush=True)


def compare(path: Path, options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        daemon = stack.enter_context(serve(path, options))
        model = stack.enter_context(load_model(path))
        cpu = daemon.cpu()
        print(f"{path.stem}: {cpu['name']}, {cpu['threads']} threads, {cpu['kernels']} kernels")
        prompts = Prompts(model.vocab_size, options.seed)
        ours = Pilotlight(daemon)

        def rivals(length: int) -> Iterator[tuple[str, Context]]:
            for side, flash in (("llama.cpp, flash on", True), ("llama.cpp, flash off", False)):
                context = open_context(model, length, threads=cpu["threads"], flash=flash)
                yield side, stack.enter_context(context)

        def run(title: str, length: int, sides: dict[str, Measure]) -> None:
            rounds = [prompts.next(length) for _ in range(1 + options.rounds)]
            report(title, alternate(daemon, sides, rounds))

        sides = {side: llama_prompt(context) for side, context in rivals(PROMPT_TOKENS)}
        run(f"Prompt of {PROMPT_TOKENS} tokens", PROMPT_TOKENS, {OURS: ours.prompt} | sides)

        depth = options.depth
        history = prompts.next(depth)
        sides = {
            side: llama_generation(context, history)
            for side, context in rivals(depth + GENERATED_TOKENS)
        }
        title = f"Generation of {GENERATED_TOKENS} tokens at depth {depth}"
        run(title, depth, {OURS: ours.generation} | sides)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--rounds", type=positive, default=5, help="after one warm-up")
    parser.add_argument(
        "--depth", type=lambda text: max(int(text), 1), default=1, help="tokens before generation"
    )
    parser.add_argument("--seed", type=int, default=0)
    add_daemon_arguments(parser)
    options = parser.parse_args()
    print(
        f"llama-cpp-python {llama_cpp.__version__}, {llama_cpp.llama_print_system_info().decode()}"
    )
    for path in options.models:
        compare(path, options)


if __name__ == "__main__":
    main()
