"""The rates of llama.cpp, in this process, and of any llama-bench program."""

import ctypes
import json
import random
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import llama_cpp

from daemon import BenchmarkError

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "reference"))
from llama_context import BATCH, Context, Model, load_model, open_context

FLASH = {"on": [True], "off": [False], "best": [True, False]}
NEAR = 0.7
COPIED_TOKENS = 32
SPARE = 1  # the sequence through which state is copied

Peer = TypeVar("Peer")


def llama_features() -> str:
    return str(llama_cpp.llama_print_system_info().decode()).strip(" |")


def contenders(peers: list[Peer], trial: Callable[[Peer], float]) -> list[Peer]:
    """Warms each up, and keeps those whose trial is too near the best to tell them apart."""
    rates = [trial(peer) for peer in peers]
    return [peer for peer, rate in zip(peers, rates, strict=True) if rate >= NEAR * max(rates)]


class LlamaCpp:
    """A context that starts each measurement with `depth` tokens in its state."""

    def __init__(self, context: Context, flash: bool, depth: int) -> None:
        self.name = f"llama.cpp, flash {'on' if flash else 'off'}"
        self.context = context
        self.memory = llama_cpp.llama_get_memory(context.handle)
        self.rng = random.Random(depth)
        self.depth = depth
        self.fill()
        self.history = self.save()

    def prompt(self, tokens: int) -> float:
        self.rewind()
        start = time.perf_counter()
        self.append(tokens)
        return tokens / (time.perf_counter() - start)

    def generation(self, tokens: int) -> float:
        self.rewind()
        (token,) = self.fresh(1)
        start = time.perf_counter()
        for _ in range(tokens):
            token = int(self.context.decode([token]).argmax())
        return tokens / (time.perf_counter() - start)

    def fresh(self, length: int) -> list[int]:
        return self.rng.choices(range(self.context.model.vocab_size), k=length)

    def append(self, tokens: int) -> None:
        for done in range(0, tokens, BATCH):
            self.context.decode(self.fresh(min(BATCH, tokens - done))).argmax()

    def length(self) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self.memory, 0)) + 1

    def fill(self) -> None:
        """A history's length alone sets its cost. So where state can move to other positions, a
        few tokens are computed and their state is repeated, which saves minutes."""
        if self.depth > COPIED_TOKENS and state_can_move(self.context):
            self.append(COPIED_TOKENS)
            piece = self.save()
            for position in range(COPIED_TOKENS, self.depth - COPIED_TOKENS, COPIED_TOKENS):
                self.restore(piece, SPARE)
                llama_cpp.llama_memory_seq_add(self.memory, SPARE, -1, -1, position)
                llama_cpp.llama_memory_seq_cp(self.memory, SPARE, 0, -1, -1)
                llama_cpp.llama_memory_seq_rm(self.memory, SPARE, -1, -1)
        # Computing the last ones also turns the moved keys to their new positions.
        self.append(self.depth - self.length())

    def save(self) -> "ctypes.Array[ctypes.c_uint8]":
        size = llama_cpp.llama_state_seq_get_size(self.context.handle, 0)
        state: ctypes.Array[ctypes.c_uint8] = (ctypes.c_uint8 * size)()
        llama_cpp.llama_state_seq_get_data(self.context.handle, state, size, 0)
        return state

    def restore(self, state: "ctypes.Array[ctypes.c_uint8]", sequence: int) -> None:
        if not llama_cpp.llama_state_seq_set_data(self.context.handle, state, len(state), sequence):
            raise BenchmarkError("llama.cpp refuses the state that it saved.")

    def rewind(self) -> None:
        """Restores rather than truncates, which recurrent and sliding layers do not allow."""
        llama_cpp.llama_memory_clear(self.memory, False)
        if self.depth:
            self.restore(self.history, 0)
        if self.length() != self.depth:
            raise BenchmarkError(f"llama.cpp holds {self.length()} tokens, not {self.depth}.")


def state_can_move(context: Context) -> bool:
    model = context.model.handle
    return bool(
        llama_cpp.llama_memory_can_shift(llama_cpp.llama_get_memory(context.handle))
        and not llama_cpp.llama_model_is_recurrent(model)
        and not llama_cpp.llama_model_is_hybrid(model)
        and not llama_cpp.llama_model_n_swa(model)
    )


class LlamaContexts:
    """Loads the model, and opens the contexts for a depth, when they are first asked for."""

    def __init__(self, stack: ExitStack, path: Path, threads: int, flash: str, room: int) -> None:
        self.stack, self.path, self.threads, self.flash = stack, path, threads, flash
        self.room = room  # for the tokens that follow a history
        self.model: Model | None = None
        self.opened: dict[int, list[LlamaCpp]] = {}

    def at(self, depth: int) -> list[LlamaCpp]:
        """One for each setting of flash attention."""
        if depth not in self.opened:
            self.opened[depth] = [
                self.stack.enter_context(self.open(depth, flash)) for flash in FLASH[self.flash]
            ]
        return self.opened[depth]

    @contextmanager
    def open(self, depth: int, flash: bool) -> Iterator[LlamaCpp]:
        self.model = self.model or self.stack.enter_context(load_model(self.path))
        with open_context(
            self.model,
            depth + self.room,
            threads=self.threads,
            flash=flash,
            sequences=2 if depth else 1,
            rewinds=False,
        ) as context:
            yield LlamaCpp(context, flash, depth)


class LlamaBench:
    """A llama-bench of llama.cpp or of a fork. It keeps no history from one run to the next."""

    def __init__(self, command: str, path: Path, threads: int, flash: bool) -> None:
        self.name = f"`{command}`, flash {'on' if flash else 'off'}"
        self.command = [*shlex.split(command), "-m", str(path), "-t", str(threads)]
        self.command += ["-fa", str(int(flash)), "-r", "1", "-o", "json"]

    def prompt(self, tokens: int) -> float:
        return self.run("-p", str(tokens), "-n", "0")

    def generation(self, tokens: int) -> float:
        return self.run("-p", "0", "-n", str(tokens))

    def run(self, *test: str) -> float:
        command = [*self.command, *test]
        ran = subprocess.run(command, capture_output=True, text=True, errors="replace")
        try:
            # Some forks print notes around the list of results.
            results, _ = json.JSONDecoder().raw_decode(ran.stdout, ran.stdout.index("[\n"))
            (result,) = results
            return float(result["avg_ts"])
        except (ValueError, KeyError) as error:
            raise BenchmarkError(
                f"`{shlex.join(command)}` did not give one result:\n{ran.stderr[-1000:]}"
            ) from error
