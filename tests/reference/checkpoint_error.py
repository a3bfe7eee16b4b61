#!/usr/bin/env python3
"""How far llama.cpp, running a GGUF file, is from the Llama checkpoint that it was made of.

The checkpoint is run here in the conventions of the transformers library, so this knows nothing
of how a conversion reorders rows or stores RoPE's scaling. Prints {"error": ..., "tokens": [...]}:
the mean difference in log-probability, and llama.cpp's tokens for a text.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from llama_context import Model, load_model
from logprobs import score

LENGTH = 96


def read_weights(folder: Path) -> dict[str, np.ndarray]:
    weights = {}
    for path in folder.glob("*.safetensors"):
        raw = path.read_bytes()
        start = 8 + int.from_bytes(raw[:8], "little")
        table = json.loads(raw[8:start])
        table.pop("__metadata__", None)
        for name, entry in table.items():
            data = raw[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
            if entry["dtype"] == "BF16":
                data = (np.frombuffer(data, "<u2").astype("<u4") << 16).tobytes()
            values = np.frombuffer(data, "<f2" if entry["dtype"] == "F16" else "<f4")
            weights[name.removesuffix(".weight")] = values.astype(float).reshape(entry["shape"])
    return weights


def frequencies(config: dict[str, Any], head: int) -> np.ndarray:
    plain: np.ndarray = config["rope_theta"] ** (-np.arange(0, head, 2) / head)
    scaling = config["rope_scaling"]
    slowed: np.ndarray = plain / scaling["factor"]
    if scaling.get("rope_type") != "llama3":
        return slowed
    turns = scaling["original_max_position_embeddings"] * plain / (2 * np.pi)
    share = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return np.asarray(share * plain + (1 - share) * slowed)


def log_softmax(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows - np.logaddexp.reduce(rows, axis=-1, keepdims=True))


def forward(config: dict[str, Any], weights: dict[str, np.ndarray], ids: list[int]) -> np.ndarray:
    """The log-probability of every token after each of `ids`."""
    heads = config["num_attention_heads"]
    head = config.get("head_dim", config["hidden_size"] // heads)
    turn = np.exp(1j * np.outer(np.arange(len(ids)), frequencies(config, head)))
    future = np.triu(np.full((len(ids), len(ids)), -np.inf), 1)

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        size = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return np.asarray(x / size * weights[name])

    def by_head(x: np.ndarray, name: str) -> np.ndarray:
        split = (x @ weights[name].T).reshape(len(ids), -1, head).swapaxes(0, 1)
        return np.repeat(split, heads // len(split), axis=0)

    def rotate(x: np.ndarray) -> np.ndarray:
        turned = (x[..., : head // 2] + 1j * x[..., head // 2 :]) * turn
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = weights["model.embed_tokens"][ids]
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (by_head(normed, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        attention = np.exp(log_softmax(rotate(q) @ rotate(k).mT / np.sqrt(head) + future))
        mixed = (attention @ v).swapaxes(0, 1).reshape(len(ids), -1)
        x = x + mixed @ weights[f"{layer}.self_attn.o_proj"].T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (normed @ weights[f"{layer}.mlp.{part}_proj"].T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj"].T
    output = weights.get("lm_head", weights["model.embed_tokens"])
    return log_softmax(norm(x, "model.norm") @ output.T)


def tokenize(model: Model, text: bytes) -> list[int]:
    if not (vocab := llama_cpp.llama_model_get_vocab(model.handle)):
        raise SystemExit("llama.cpp finds no vocabulary")
    ids = (llama_cpp.llama_token * LENGTH)()
    count = llama_cpp.llama_tokenize(vocab, text, len(text), ids, LENGTH, True, False)
    return list(ids[:count])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("text")
    args = parser.parse_args()
    config = json.loads((args.checkpoint / "config.json").read_text())
    ids = np.random.default_rng(0).integers(config["vocab_size"], size=LENGTH).tolist()
    expected = forward(config, read_weights(args.checkpoint), ids)[np.arange(LENGTH - 1), ids[1:]]
    with load_model(args.model) as model:
        found = score(model, ids, fast=False, threads=1).logprobs
        tokens = tokenize(model, args.text.encode())
    print(json.dumps({"error": float(np.abs(expected - found).mean()), "tokens": tokens}))


if __name__ == "__main__":
    main()
