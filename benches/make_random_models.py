#!/usr/bin/env python3
"""Write random-weight GGUF files with the shapes of models that people run.

They have what small models lack: offsets beyond 4 GiB, heads of 128 to 512, vocabularies of up to
262,144 tokens and 128 experts. qwen3-30b-a3b has 12 of its 48 layers unless --layers says
otherwise, so that 24 GB of memory hold it beside llama.cpp's repacked copy.
"""

import argparse
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.random import Generator

from daemon import positive

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "tools"))
import tiny_gemmas
import tiny_llamas
import tiny_qwen35
from random_weights import FullModel, Shape
from tiny_model import PEAK, STREAM
from tiny_vocab import GEMMA4, LLAMA3, QWEN2, QWEN35

# The gain with which a block adds to a residual stream that starts at 1. Each block then moves the
# logits, but 64 of them do not blow a rounding error up until it hides a real one.
BRANCH = 0.2


def llama31(shape: Shape, rng: Generator) -> FullModel:
    base = 5e5
    model = FullModel("llama", LLAMA3, shape, rng)
    model.frame(tied=False, epsilon=1e-5, embedding_scale=STREAM)
    model.keys |= {"rope.freq_base": base, "rope.dimension_count": model.head}
    tiny_llamas.add_layers(model, BRANCH)
    model.tensors["rope_freqs.weight"] = tiny_llamas.llama3_rope_factors(model.head, base, 8192, 8)
    return model


def qwen3_experts(shape: Shape, rng: Generator) -> FullModel:
    count, chosen, neurons = 128, 8, 768
    model = FullModel("qwen3moe", QWEN2, shape, rng)
    model.frame(tied=False, epsilon=1e-6, embedding_scale=STREAM)
    model.experts_shape = (count, neurons)
    model.keys |= {
        "rope.freq_base": 1e6,
        "expert_count": count,
        "expert_used_count": chosen,
        "expert_feed_forward_length": neurons,
    }
    tiny_llamas.add_layers(model, BRANCH)
    for block in model.blocks():
        model.head_norms(block)
    return model


def qwen35(shape: Shape, rng: Generator) -> FullModel:
    interval, key_heads, value_heads, size = 4, 16, 32, 128
    model = FullModel("qwen35", QWEN35, shape, rng)
    model.frame(tied=True, epsilon=1e-6)
    model.keys |= {
        "full_attention_interval": interval,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": tiny_qwen35.TAPS,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.state_size": size,
        "ssm.inner_size": value_heads * size,
    }
    for number, block in enumerate(model.blocks(), 1):
        if number % interval:
            tiny_qwen35.add_delta_rule(model, block, key_heads, value_heads, size)
        else:
            tiny_qwen35.add_gated_attention(model, block)
        model.norm(f"{block}.post_attention_norm")
        model.feed_forward(block)
    return model


def gemma4_e2b(shape: Shape, rng: Generator) -> FullModel:
    """Every fifth layer sees all. Those after the 15th share keys and values, and have twice the
    neurons."""
    wide, narrow, inputs = shape.head, shape.head // 2, 256
    own = min(15, shape.layers)
    slides = [layer % 5 != 4 for layer in range(shape.layers)]
    neurons = [shape.neurons * (1 if layer < own else 2) for layer in range(shape.layers)]
    model = FullModel("gemma4", GEMMA4, shape, rng)
    tiny_gemmas.add_frame(model)
    model.keys |= {
        "feed_forward_length": neurons,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": shape.layers - own,
        "attention.key_length_swa": narrow,
        "attention.value_length_swa": narrow,
        "embedding_length_per_layer_input": inputs,
        "final_logit_softcapping": 30.0,
        "rope.dimension_count": wide,
        "rope.dimension_count_swa": narrow,
        "rope.freq_base_swa": 1e4,
    }
    model.tensors["rope_freqs.weight"] = np.repeat([1.0, 1e30, 1e30, 1e30], wide // 8)
    all_inputs = shape.layers * inputs
    model.linear("per_layer_token_embd", shape.vocab_size, all_inputs, gain=math.sqrt(shape.layers))
    model.linear("per_layer_model_proj", all_inputs, shape.width)
    model.norm("per_layer_proj_norm", size=inputs)
    for layer, block in enumerate(model.blocks()):
        model.head, model.neurons = narrow if slides[layer] else wide, neurons[layer]
        tiny_gemmas.add_layer(model, block, PEAK * model.head**-0.25)
        if layer >= own:
            model.drop(block, "attn_k", "attn_v", "attn_k_norm")
        model.linear(f"{block}.inp_gate", inputs, shape.width, gain=1 / STREAM)
        model.linear(f"{block}.proj", shape.width, inputs)
        model.norm(f"{block}.post_norm", tiny_gemmas.ADDED / 2)
        model.tensors[f"{block}.layer_output_scale.weight"] = rng.uniform(0.6, 0.9, 1)
    return model


@dataclass(frozen=True)
class Recipe:
    title: str
    build: Callable[[Shape, Generator], FullModel]
    shape: Shape
    usual_layers: int | None = None  # where the whole would be too large


RECIPES = {
    # Shapes: layers, width, heads, key-value heads, head, neurons, vocabulary, context.
    "llama31-8b": Recipe(
        "Llama 3.1 8B", llama31, Shape(32, 4096, 32, 8, 128, 14336, 128_256, 131_072)
    ),
    "qwen35-4b": Recipe("Qwen3.5 4B", qwen35, Shape(32, 2560, 16, 4, 256, 9216, 248_320, 262_144)),
    "gemma4-e2b": Recipe(
        "Gemma 4 E2B", gemma4_e2b, Shape(35, 1536, 8, 1, 512, 6144, 262_144, 131_072)
    ),
    "qwen3-30b-a3b": Recipe(
        "Qwen3 30B A3B", qwen3_experts, Shape(48, 2048, 32, 4, 128, 6144, 151_936, 40_960), 12
    ),
}


def make(name: str, options: argparse.Namespace) -> Path:
    recipe = RECIPES[name]
    layers = options.layers or recipe.usual_layers or recipe.shape.layers
    model = recipe.build(replace(recipe.shape, layers=layers), np.random.default_rng(options.seed))
    cut = "" if layers == recipe.shape.layers else f"-{layers}-layers"
    path: Path = options.folder / f"{name}{cut}-{options.quant}.gguf"
    part = path.with_suffix(".part")
    model.write_quantized(part, options.quant, f"Random weights in the shape of {recipe.title}")
    return part.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(RECIPES)}")
    parser.add_argument("--quant", choices=["Q4_K_M", "Q8_0"], default="Q4_K_M")
    parser.add_argument("--layers", type=positive, help="fewer, for the simulator")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in RECIPES]:
        parser.error(f"unknown model: {', '.join(unknown)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names or RECIPES:
        path = make(name, options)
        print(f"{path}  {path.stat().st_size / 2**30:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
