#!/usr/bin/env python3
"""Compare Pilotlight's log-probabilities with llama.cpp's, on random token ids.

Honest implementations of a quantized model differ by their rounding. To show how much is to be
expected, llama.cpp's other paths are compared with its most exact one as well.

    $(tests/setup python) benches/make_random_models.py FOLDER llama31-8b
    cargo build --release && $(tests/setup python) benches/agree.py FOLDER/llama31-8b-Q4_K_M.gguf
"""

import argparse
import random
import sys
from pathlib import Path
from statistics import fmean, pstdev

from daemon import BenchmarkError, add_daemon_arguments, positive, serve

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "reference"))
from llama_context import load_model
from logprobs import Scores, score


def report(name: str, scores: Scores, exact: Scores) -> None:
    differences = [abs(a - b) for a, b in zip(scores.logprobs, exact.logprobs, strict=True)]
    same = fmean(a == b for a, b in zip(scores.best, exact.best, strict=True))
    print(f"  {name:<34}{fmean(differences):8.4f}{max(differences):9.4f}{same:11.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=positive, default=128, help="how many to score")
    parser.add_argument("--seed", type=int, default=0)
    add_daemon_arguments(parser)
    options = parser.parse_args()

    with load_model(options.model) as model:
        ids = random.Random(options.seed).choices(range(model.vocab_size), k=1 + options.tokens)
        with serve(options.model, options) as daemon:
            cpu = daemon.cpu()
            answer = daemon.ask({"op": "score", "raw": ids})
            if None in answer["logprobs"]:  # JSON has no other way to say NaN
                raise BenchmarkError("Pilotlight gave a log-probability that is not finite.")
        threads = cpu["threads"]

        exact = score(model, ids, fast=False, threads=threads)
        print(
            f"{options.model.stem}: {options.tokens} tokens, with log-probabilities of "
            f"{fmean(exact.logprobs):.2f} ± {pstdev(exact.logprobs):.2f} "
            f"and {len(set(exact.best))} different best ids"
        )
        print(f"  {'Against the exact llama.cpp':<34}{'mean':>8}{'largest':>9}{'same best':>11}")
        report(f"Pilotlight, {cpu['kernels']}", Scores(answer["logprobs"], answer["best"]), exact)
        report("llama.cpp, fast", score(model, ids, fast=True, threads=threads), exact)
        stepwise = score(model, ids, fast=True, threads=threads, step=1)
        report("llama.cpp, fast, token by token", stepwise, exact)


if __name__ == "__main__":
    main()
