#!/usr/bin/env python3
"""Compare Pilotlight's speed, through its socket, with that of a natively built llama.cpp.

The sides take turns, with equal threads. llama.cpp runs with flash attention on and off, and the
faster counts; a setting that is far behind in the warm-up drops out. Pilotlight speculates only in
the rows that measure speculation, which need SmolLM2 or a model made from it. A ratio is the median
of the rounds' ratios, with their range.
The table goes to standard output, and progress to standard error.

    cargo build --release && $(tests/setup python) benches/compare.py big-Q4_K_M.gguf

LLAMA_CPP_LIB_PATH names the folder of another build of llama.cpp. For the AVX2 kernels:

    CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DLLAVA_BUILD=OFF" $(tests/setup python) -m pip \\
        install --no-deps --no-cache-dir --no-binary llama-cpp-python --target llama-avx2 \\
        "$(grep ^llama-cpp-python tests/requirements.txt)"
    LLAMA_CPP_LIB_PATH=$PWD/llama-avx2/llama_cpp/lib $(tests/setup python) benches/compare.py \\
        big-Q4_K_M.gguf --set cpu.kernels=avx2 --rows prompt,generation
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import llama_cpp

from daemon import BenchmarkError, add_daemon_arguments, positive
from speed import texts
from speed.limits import measure_limits
from speed.ours import Pilotlight, pilotlight
from speed.peers import FLASH, LlamaBench, LlamaContexts, LlamaCpp, contenders, llama_features
from speed.table import COLUMNS, Row, Target, markdown
from speed.turns import Clock, Side, alternate
from speed.work import Work, generation_work, prompt_work

REQUESTS = 4
TRIAL_SHARE = 4  # a warm-up has a quarter of a round's tokens

TARGETS = {
    "prompt": Target(2.2, 3),
    "deep-prompt": Target(2.5, 4),
    "generation": Target(1.1, 1.3, or_share=0.9),
    "deep-generation": Target(1.6, 2),
    "four": Target(2.8, 3.5),
    "edit": Target(1.8, 3),
    "entities": Target(1.8, 3),
    "prose": Target(0.97),
}
AVX2_TARGETS = {"prompt": Target(1.3, 1.8), "generation": Target(1.0, 1.2)}
PARITY = dict.fromkeys(["prompt", "deep-prompt", "generation", "deep-generation"], Target(1.0))


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Comparison:
    """One model's rows. Each program is started once, by the first row that needs it."""

    def __init__(self, stack: ExitStack, path: Path, options: argparse.Namespace) -> None:
        self.stack, self.path, self.options = stack, path, options
        self.ours = stack.enter_context(pilotlight(path, options))
        self.cpu = self.ours.daemon.cpu()
        room = max(options.prompt, options.tokens)
        self.llama = LlamaContexts(stack, path, self.cpu["threads"], options.flash, room)
        if self.cpu["kernels"] == "avx2" and any(
            feature in llama_features() for feature in ("AVX512 = 1", "AVX_VNNI = 1")
        ):
            raise SystemExit(
                "The avx2 kernels need a llama.cpp that is built for AVX2: see --help."
            )

    @cached_property
    def speculating(self) -> Pilotlight:
        return self.stack.enter_context(pilotlight(self.path, self.options, speculation=True))

    def target(self, row: str) -> Target | None:
        if self.options.parity:
            return PARITY.get(row)
        return (AVX2_TARGETS if self.cpu["kernels"] == "avx2" else TARGETS).get(row)

    def rows(self, name: str) -> Iterator[Row]:
        model, prompt, tokens = self.ours.model, self.options.prompt, self.options.tokens
        depth = self.options.depth if name.startswith("deep-") else 0
        after = f" after {depth:,}" if depth else ""
        match name.removeprefix("deep-"):
            case "prompt":
                sides = self.sides(depth, prompt, self.ours.prompt, lambda peer: peer.prompt)
                work = prompt_work(model, prompt, depth) * (1 / prompt)
                yield from self.race(name, f"Prompt of {prompt:,}{after}", sides, work)
            case "generation":
                sides = self.sides(depth, tokens, self.ours.generation, lambda p: p.generation)
                work = generation_work(model, tokens, depth) * (1 / tokens)
                yield from self.race(name, f"Generation{after}", sides, work)
            case "four":
                clock = self.ours.daemon.cpu_seconds
                sides = [
                    [Side("four", partial(self.ours.total_generation, tokens, REQUESTS), clock)],
                    [Side("One request", partial(self.ours.generation, tokens), clock)],
                ]
                work = generation_work(model, tokens, 0, REQUESTS) * (1 / (tokens * REQUESTS))
                yield from self.race(name, "Four requests at once", sides, work)
            case "edit":
                yield from self.speculation(name, "An edit", texts.EDIT)
            case "entities":
                yield from self.speculation(name, "Entity names in JSON", texts.ENTITY_LIST)
            case "prose":
                yield from self.speculation(name, "Ordinary prose", texts.PROSE)

    def sides(
        self,
        depth: int,
        tokens: int,
        ours: Callable[[int, int], float],
        theirs: Callable[[LlamaCpp | LlamaBench], Callable[[int], float]],
    ) -> list[list[Side]]:
        """Pilotlight and its peers, warm, and each peer at the settings that may be its best."""

        def warm(peers: Sequence[LlamaCpp | LlamaBench], clock: Clock | None) -> list[Side]:
            kept = contenders(list(peers), lambda peer: theirs(peer)(few))
            return [Side(peer.name, partial(theirs(peer), tokens), clock) for peer in kept]

        few = max(tokens // TRIAL_SHARE, 1)
        ours(few, depth)
        sides = [
            [Side("Pilotlight", partial(ours, tokens, depth), self.ours.daemon.cpu_seconds)],
            warm(self.llama.at(depth), time.process_time),
        ]
        for command in [] if depth else self.options.peer:
            flashes, threads = FLASH[self.options.flash], self.cpu["threads"]
            sides.append(
                warm([LlamaBench(command, self.path, threads, on) for on in flashes], None)
            )
        return sides

    def speculation(self, name: str, title: str, request: dict[str, Any]) -> Iterator[Row]:
        """The limit is that of a token a pass, which speculation may exceed."""
        plain = self.ours.ask(request).done
        note(f"{title} is answered: {plain['text']!r}")

        def rate(daemon: Pilotlight) -> float:
            answer = daemon.ask(request)
            if answer.done["text"] != plain["text"]:
                raise BenchmarkError(f"The answer changed to {answer.done['text']!r}.")
            return answer.generation_rate

        self.speculating.ask({**request, "max_tokens": 1})
        sides = [
            [Side(label, partial(rate, daemon), daemon.daemon.cpu_seconds)]
            for label, daemon in (("speculation", self.speculating), ("No speculation", self.ours))
        ]
        work = generation_work(self.ours.model, 1, plain["usage"]["prompt"])
        repeated = texts.repeated_share(plain["text"], request["prompt"])
        yield from self.race(name, f"{title}, {repeated:.0%} repeated", sides, work)

    def race(self, name: str, title: str, teams: list[list[Side]], work: Work) -> Iterator[Row]:
        """A row for the fastest of each team after the first. The target is against the second."""
        sides = [side for team in teams for side in team]
        rates = dict(zip(sides, alternate(sides, self.options.rounds), strict=True))
        ours, *rivals = (max(team, key=lambda side: median(rates[side])) for team in teams)
        for rival in rivals:
            target = self.target(name) if rival is rivals[0] else None
            yield Row(title, rates[ours], rival.name, rates[rival], target, work)


def compare(path: Path, options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        comparison = Comparison(stack, path, options)
        cpu = comparison.cpu
        limits = measure_limits(path, cpu["threads"], cpu["kernels"])
        rows = []
        for name in options.rows:
            start = time.monotonic()
            for row in comparison.rows(name):
                rows.append(row)
                note(f"{time.monotonic() - start:.0f} s: {' | '.join(row.cells(limits))}")
        limits = limits.best(measure_limits(path, cpu["threads"], cpu["kernels"]))
    print(f"\n`{path.stem}`, {options.rounds} rounds, on {cpu['threads']} threads of {cpu['name']}")
    print(f"with the `{cpu['kernels']}` kernels. The limits are {limits}.\n")
    print(markdown(COLUMNS, [row.cells(limits) for row in rows]), flush=True)


def row_names(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in TARGETS]:
        raise argparse.ArgumentTypeError(f"no row is {unknown[0]!r}; try {', '.join(TARGETS)}")
    return names


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL")
    add("--rows", type=row_names, default=list(TARGETS), help=f"default: {','.join(TARGETS)}")
    add("--rounds", type=positive, default=5, help="after a short warm-up")
    add("--prompt", type=positive, default=512, help="the tokens of a prompt")
    add("--tokens", type=positive, default=64, help="the tokens to generate")
    add("--depth", type=positive, default=4096, help="the tokens of history in the deep rows")
    add("--flash", choices=FLASH, default="best", help="llama.cpp's flash attention")
    add("--parity", action="store_true", help="the only target is to be as fast as llama.cpp")
    add(
        "--peer",
        action="append",
        default=[],
        metavar="COMMAND",
        help="a llama-bench, with any flags of its own, for the rows prompt and generation",
    )
    add("--seed", type=int, default=0)
    add_daemon_arguments(parser)
    options = parser.parse_args()
    print(f"The peer is llama-cpp-python {llama_cpp.__version__}: {llama_features()}", flush=True)
    for path in options.models:
        compare(path, options)


if __name__ == "__main__":
    main()
