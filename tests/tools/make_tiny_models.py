#!/usr/bin/env python3
"""Write tiny random-weight GGUF files with the keys and tensors of released models.

Weights are scaled so that every feature moves the logits within about 100 tokens, and "original"
context lengths are shrunk for the same reason. Token ids below 512 are valid in every model.
"""

import argparse
import math
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import gguf
import numpy as np

from tiny_vocab import LLAMA2, LLAMA3, Vocab, add_vocab

WIDTH = 256
STREAM = 0.03  # RMS of the embeddings: small, as in real models, so that the norm's epsilon counts
BRANCH = 1.05 * STREAM  # gain of the matrix through which a block adds to the residual stream
PEAK = 1.45  # RMS of queries and keys; attention scores have a spread of PEAK squared
SPREAD = 2.7  # standard deviation of the logits

T = TypeVar("T")


class Model:
    """One file's keys and tensors. Shapes are in numpy's order: (outputs, inputs)."""

    def __init__(self, architecture: str, vocab: Vocab, rng: np.random.Generator) -> None:
        self.architecture = architecture
        self.vocab = vocab
        self.rng = rng
        self.gguf_version = 3
        self.layers = self.pick(2, 3, 4)
        self.neurons = self.pick(512, 768)
        self.vocab_size = self.pick(512, 515, 520)
        self.heads, self.kv_heads = self.pick((4, 2), (8, 2), (8, 4))
        self.head = WIDTH // self.heads
        self.keys: dict[str, int | float] = {}  # without the architecture's prefix
        self.tensors: dict[str, np.ndarray] = {}

    def pick(self, *options: T) -> T:
        return options[self.rng.integers(len(options))]

    def linear(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        deviation = gain / math.sqrt(inputs)
        self.tensors[f"{name}.weight"] = self.rng.normal(0, deviation, (outputs, inputs))

    def norm(self, name: str, gain: float = 1.0) -> None:
        self.tensors[f"{name}.weight"] = gain * self.rng.uniform(0.5, 1.4, WIDTH)

    def embedding_and_output(self, *, tied: bool) -> None:
        self.tensors["token_embd.weight"] = self.rng.normal(0, STREAM, (self.vocab_size, WIDTH))
        if tied:
            self.norm("output_norm", SPREAD / (STREAM * math.sqrt(WIDTH)))
            # With positive gains a tied output would always predict its input token.
            self.tensors["output_norm.weight"] *= self.rng.permutation([-1, 1] * (WIDTH // 2))
        else:
            self.norm("output_norm", SPREAD)
            self.linear("output", self.vocab_size, WIDTH)

    def attention(self, block: str) -> None:
        self.norm(f"{block}.attn_norm")
        self.linear(f"{block}.attn_q", self.heads * self.head, WIDTH, PEAK)
        self.linear(f"{block}.attn_k", self.kv_heads * self.head, WIDTH, PEAK)
        self.linear(f"{block}.attn_v", self.kv_heads * self.head, WIDTH)
        self.linear(f"{block}.attn_output", WIDTH, self.heads * self.head, BRANCH)

    def feed_forward(self, block: str) -> None:
        self.norm(f"{block}.ffn_norm")
        self.linear(f"{block}.ffn_gate", self.neurons, WIDTH)
        self.linear(f"{block}.ffn_up", self.neurons, WIDTH)
        self.linear(f"{block}.ffn_down", WIDTH, self.neurons, BRANCH)

    def transformer(self, *, tied: bool) -> None:
        self.keys |= {
            "block_count": self.layers,
            "context_length": 1024,
            "embedding_length": WIDTH,
            "feed_forward_length": self.neurons,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": self.head,
        }
        self.embedding_and_output(tied=tied)
        for layer in range(self.layers):
            self.attention(f"blk.{layer}")
            self.feed_forward(f"blk.{layer}")

    def write(self, path: Path, *, f32: bool, shards: int) -> list[Path]:
        """Returns the files written. Shards are named and keyed as llama.cpp's are."""
        tensors_each = math.ceil(len(self.tensors) / shards) if shards > 1 else 0
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=tensors_each)
        writer.add_file_type(gguf.LlamaFileType.ALL_F32 if f32 else gguf.LlamaFileType.MOSTLY_F16)
        writer.add_name("Tiny random model")
        add_vocab(writer, self.vocab, self.vocab_size)
        for key, value in self.keys.items():
            if isinstance(value, int):
                writer.add_uint32(f"{self.architecture}.{key}", value)
            else:
                writer.add_float32(f"{self.architecture}.{key}", value)
        for name, data in self.tensors.items():
            writer.add_tensor(
                name, data.astype(np.float32 if f32 or data.ndim == 1 else np.float16)
            )
        paths = writer.format_shard_names(path)
        if len(paths) != shards:
            raise SystemExit(f"{len(self.tensors)} tensors do not make {shards} even shards")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        # The writer knows only version 3, which differs from a little-endian 2 in this field alone.
        for written in paths:
            with written.open("r+b") as file:
                file.seek(4)
                file.write(struct.pack("<I", self.gguf_version))
        return paths


def llama3_rope_factors(head: int, base: float, original_context: int, factor: float) -> np.ndarray:
    """What divides each pair's frequency: `factor` if it turned less than once in the original
    context, 1 if more than four times, and a blend between."""
    turns = original_context * base ** -(np.arange(0, head, 2) / head) / (2 * math.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / factor))


def llama2(rng: np.random.Generator) -> Model:
    """An old file: GGUF version 2, no grouped heads, no RoPE base and no template."""
    model = Model("llama", LLAMA2, rng)
    model.gguf_version = 2
    model.kv_heads = model.heads
    model.transformer(tied=False)
    return model


def llama3(rng: np.random.Generator) -> Model:
    """Grouped heads, RoPE factors, and the tied output of Llama 3.2."""
    base = 5e5
    model = Model("llama", LLAMA3, rng)
    model.transformer(tied=True)
    model.keys |= {
        "attention.key_length": model.head,
        "attention.value_length": model.head,
        "rope.freq_base": base,
        "vocab_size": model.vocab_size,
    }
    model.tensors["rope_freqs.weight"] = llama3_rope_factors(model.head, base, 64, 32)
    return model


RECIPES: dict[str, Callable[[np.random.Generator], Model]] = {"llama2": llama2, "llama3": llama3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(RECIPES)}")
    parser.add_argument("--seed", type=int, default=0, help="selects the weights and the shapes")
    parser.add_argument("--f32", action="store_true", help="F32 matrices instead of F16")
    parser.add_argument(
        "--shards", type=int, default=1, help="write NAME-split-00001-of-0000N.gguf and the rest"
    )
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in RECIPES]:
        parser.error(f"unknown model: {', '.join(unknown)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or RECIPES:
        model = RECIPES[name](np.random.default_rng([args.seed, zlib.crc32(name.encode())]))
        path = args.folder / (f"{name}-split.gguf" if args.shards > 1 else f"{name}.gguf")
        print(*model.write(path, f32=args.f32, shards=args.shards), sep="\n")


if __name__ == "__main__":
    main()
