"""A random-weight model of full size, built from the blocks that describe the tiny ones.

Matrices are only described until the file is written. They are then drawn directly in their
quantized form, one at a time, so a model needs little time or memory.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tiny_model import Model
from tiny_vocab import Vocab, add_vocab

# What llama.cpp's quantizer leaves in floats, and what its Q4_K_M gives more bits in some layers.
FLOATS = {"ffn_gate_inp": Type.F32, "ssm_conv1d": Type.F32, "per_layer_model_proj": Type.F16}
MIXED = {"attn_v", "attn_qkv", "ffn_down", "ffn_down_exps"}
NUMPY_TYPES = {Type.F32: np.float32, Type.F16: np.float16}


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head: int
    neurons: int
    vocab_size: int
    context: int


class FullModel(Model):
    def __init__(
        self, architecture: str, vocab: Vocab, shape: Shape, rng: np.random.Generator
    ) -> None:
        # The sizes that a tiny model draws are replaced, and take nothing from `rng`.
        super().__init__(architecture, vocab, np.random.default_rng(0), shape.width)
        self.rng = rng
        self.layers, self.neurons, self.vocab_size = shape.layers, shape.neurons, shape.vocab_size
        self.heads, self.kv_heads, self.head = shape.heads, shape.kv_heads, shape.head
        self.context = shape.context
        self.gains: dict[str, float] = {}  # of each matrix: its output's RMS for an input of RMS 1

    def linear(self, name: str, *shape: int, gain: float = 1.0) -> None:
        self.tensors[f"{name}.weight"] = np.broadcast_to(np.nan, shape)  # a shape without memory
        self.gains[f"{name}.weight"] = gain

    def type_of(self, name: str, quant: str) -> Type:
        if name not in self.gains:
            return Type.F32
        *block, part, _ = name.split(".")
        if part in FLOATS:
            return FLOATS[part]
        if quant == "Q8_0":
            return Type.Q8_0
        if not block:
            tied = "output.weight" not in self.tensors
            return Type.Q6_K if part == "output" or tied else Type.Q4_K
        # The outer layers, and every third one between.
        layer, outer = int(block[1]), self.layers // 8
        finer = not outer <= layer < self.layers - outer or layer % 3 == 0
        return Type.Q6_K if part in MIXED and finer else Type.Q4_K

    def draw(self, name: str, kind: Type) -> np.ndarray:
        tensor = self.tensors[name]
        if name not in self.gains:
            return tensor.astype(np.float32)
        spread = self.gains[name] / math.sqrt(tensor.shape[-1])
        if kind in NUMPY_TYPES:
            return self.rng.normal(0, spread, tensor.shape).astype(NUMPY_TYPES[kind])
        unit = gguf.dequantize(random_blocks(self.rng, kind, 1024, 1.0), kind)
        count = tensor.size // gguf.GGML_QUANT_SIZES[kind][0]
        return random_blocks(self.rng, kind, count, spread / float(unit.std()))

    def write_quantized(self, path: Path, quant: str, title: str) -> None:
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_name(title)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quant}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_vocab(writer, self.vocab, self.vocab_size)
        for key, value in (self.keys | {"context_length": self.context}).items():
            key_type = gguf.GGUFValueType.get_type(value)
            if key_type == gguf.GGUFValueType.INT32:
                key_type = gguf.GGUFValueType.UINT32
            writer.add_key_value(f"{self.architecture}.{key}", value, key_type)
        types = {name: self.type_of(name, quant) for name in self.tensors}
        for name, kind in types.items():
            shape = gguf.quant_shape_to_byte_shape(self.tensors[name].shape, kind)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, kind in types.items():
            writer.write_tensor_data(self.draw(name, kind))
        writer.close()


def f16_bytes(column: np.ndarray) -> np.ndarray:
    return column.astype("<f2").view(np.uint8)


def random_blocks(rng: np.random.Generator, kind: Type, count: int, scale: float) -> np.ndarray:
    """Blocks whose weights average zero, with F16 scales near `scale`."""
    blocks = rng.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    scales = scale * rng.uniform(0.7, 1.3, (count, 1))
    if kind == Type.Q8_0:
        # No quantizer writes -128, and kernels that negate weights rely on that.
        np.maximum(blocks.view(np.int8), -127, out=blocks.view(np.int8))
        blocks[:, :2] = f16_bytes(scales)
    elif kind == Type.Q6_K:
        blocks[:, -2:] = f16_bytes(scales)
    else:
        # Q4_K subtracts a minimum from values of 0 to 15. Near 7.5 steps, it centres them; it is
        # not just that, so that a reader which swaps the two 6-bit fields goes wrong.
        steps = rng.integers(20, 60, (count, 8), np.uint8)
        minimums = steps - 4 + rng.integers(0, 9, (count, 8), np.uint8)
        blocks[:, 0:2] = f16_bytes(scales)
        blocks[:, 2:4] = f16_bytes(7.5 * scales)
        blocks[:, 4:8] = steps[:, :4] | (steps[:, 4:] >> 4 << 6)
        blocks[:, 8:12] = minimums[:, :4] | (minimums[:, 4:] >> 4 << 6)
        blocks[:, 12:16] = (steps[:, 4:] & 15) | (minimums[:, 4:] << 4)
    return blocks
