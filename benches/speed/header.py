"""The keys and tensor shapes of a GGUF file.

`gguf.GGUFReader` makes two arrays for every token, which takes many seconds for a large vocabulary.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
from gguf import GGUFValueType

# The `struct` code of each GGUFValueType. Strings and arrays have none.
CODES = "BbHhIif?--Qqd"


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]  # inputs, outputs and, if there are any, experts
    type: gguf.GGMLQuantizationType

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def quantized(self) -> bool:
        return gguf.GGML_QUANT_SIZES[self.type][0] > 1

    @property
    def bytes(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return self.weights // block_weights * block_bytes


@dataclass(frozen=True)
class Header:
    keys: dict[str, Any]  # without the architecture's prefix
    tensors: dict[str, Tensor]


def unpack(file: BinaryIO, codes: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{codes}", file.read(struct.calcsize(f"<{codes}")))


def read_text(file: BinaryIO) -> str:
    return file.read(*unpack(file, "Q")).decode(errors="replace")


def read_value(file: BinaryIO, kind: int) -> object:
    if kind == GGUFValueType.STRING:
        return read_text(file)
    if kind == GGUFValueType.ARRAY:
        kind, count = unpack(file, "IQ")
        return [read_value(file, kind) for _ in range(count)]
    return unpack(file, CODES[kind])[0]


def read_header(path: Path) -> Header:
    """Takes a file that the daemon has loaded, and so does not check it again."""
    with path.open("rb") as file:
        _magic, _version, tensor_count, key_count = unpack(file, "4sIQQ")
        keys = {read_text(file): read_value(file, *unpack(file, "I")) for _ in range(key_count)}
        tensors = {}
        for _ in range(tensor_count):
            name, (dimensions,) = read_text(file), unpack(file, "I")
            *shape, kind, _offset = unpack(file, f"{dimensions}QIQ")
            tensors[name] = Tensor(tuple(shape), gguf.GGMLQuantizationType(kind))
    prefix = f"{keys['general.architecture']}."
    return Header({key.removeprefix(prefix): value for key, value in keys.items()}, tensors)
