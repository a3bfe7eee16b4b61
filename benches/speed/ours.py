"""Pilotlight's rates, through its socket."""

import argparse
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daemon import BenchmarkError, Daemon, Event, serve
from speed.header import Header, read_header

# A model whose state cannot rewind resumes at a checkpoint, which may be this far back.
CHECKPOINT_SLACK = 32


@dataclass(frozen=True)
class Answer:
    done: Event
    sent: float  # these three are readings of `perf_counter`
    first_token: float
    ended: float

    @property
    def generation_rate(self) -> float:
        """The daemon's own figure stands only as far as the client's clock bears it out."""
        observed = (self.done["usage"]["completion"] - 1) / (self.ended - self.first_token)
        return float(min(observed, self.done["timing"]["tokens_per_second"]))


class Pilotlight:
    def __init__(self, daemon: Daemon, model: Header, seed: int) -> None:
        self.daemon = daemon
        self.model = model
        self.rng = random.Random(seed)
        self.ids = range(len(model.keys["tokenizer.ggml.tokens"]))
        self.firsts = self.rng.sample(self.ids, len(self.ids))
        self.histories: dict[int, list[int]] = {0: []}

    def fresh(self, length: int) -> list[int]:
        """Random tokens. No two runs start alike, so not one token can come from the cache."""
        return [self.firsts.pop(), *self.rng.choices(self.ids, k=length - 1)]

    def history(self, depth: int) -> list[int]:
        """Tokens that are computed once, and from then on are in the cache."""
        if depth not in self.histories:
            self.histories[depth] = self.fresh(depth)
            self.run([], self.histories[depth], 1)
        return self.histories[depth]

    def prompt(self, tokens: int, depth: int = 0) -> float:
        answer = self.run(self.history(depth), self.fresh(tokens), 1)
        return tokens / (answer.ended - answer.sent)

    def generation(self, tokens: int, depth: int = 0) -> float:
        """The timed tokens follow the one that the prompt yields."""
        return self.run(self.history(depth), self.fresh(1), 1 + tokens).generation_rate

    def at_once(self, requests: int, prompt: int, tokens: int) -> list[Answer]:
        prompts = [self.fresh(prompt) for _ in range(requests)]
        with ThreadPoolExecutor(requests) as clients:
            return list(clients.map(lambda ids: self.run([], ids, 1 + tokens), prompts))

    def total_generation(self, tokens: int, requests: int) -> float:
        """From the earliest first token to the end of the last answer."""
        answers = self.at_once(requests, 1, tokens)
        seconds = max(each.ended for each in answers) - min(each.first_token for each in answers)
        return requests * tokens / seconds

    def run(self, history: list[int], new: list[int], tokens: int) -> Answer:
        answer = self.ask({"raw": history + new, "max_tokens": tokens, "ignore_eos": True})
        usage, depth = answer.done["usage"], len(history)
        whole = (usage["prompt"], usage["completion"]) == (depth + len(new), tokens)
        if not (whole and depth - CHECKPOINT_SLACK <= usage["cached"] <= depth):
            raise BenchmarkError(
                f"{len(new)} new tokens after {depth} cached ones should give {tokens}, "
                f"but the usage is {usage}."
            )
        return answer

    def ask(self, request: dict[str, Any]) -> Answer:
        sent = time.perf_counter()
        done = self.daemon.ask({**request, "temperature": 0})
        ended = time.perf_counter()
        return Answer(done, sent, sent + done["timing"]["first_token_ms"] / 1000, ended)


@contextmanager
def pilotlight(
    path: Path, options: argparse.Namespace, *, speculation: bool = False
) -> Iterator[Pilotlight]:
    """A daemon that has touched its weights, and has next to nothing cached."""
    settings = [*options.set, f"speculation={str(speculation).lower()}"]
    with serve(path, argparse.Namespace(**vars(options) | {"set": settings})) as daemon:
        ours = Pilotlight(daemon, read_header(path), options.seed)
        ours.run([], ours.fresh(32), 4)
        yield ours
