#!/usr/bin/env python3
"""How a GGUF file differs from a reference conversion of the same model, as JSON.

Both must have the same tensors, in the same shapes and formats, and llama.cpp must load both.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from gguf import GGUFReader

from llama_context import load_model
from logprobs import score

TOKENS = range(1000, 1032)


def differing_keys(model: GGUFReader, reference: GGUFReader) -> list[str]:
    """The reference's keys for the architecture and tokenizer that `model` does not match."""
    return [
        key
        for key, field in reference.fields.items()
        if not key.startswith(("GGUF.", "general.name"))
        and not (
            (ours := model.fields.get(key))
            and (ours.types, ours.contents()) == (field.types, field.contents())
        )
    ]


def differing_bytes(model: GGUFReader, reference: GGUFReader) -> int:
    ours, theirs = (
        {(t.name, t.tensor_type, tuple(t.shape)): t.data for t in reader.tensors}
        for reader in (model, reference)
    )
    if unmatched := ours.keys() ^ theirs.keys():
        raise SystemExit(f"Only one of the files has {sorted(unmatched)}")
    return sum(
        int(np.count_nonzero(ours[key].view(np.uint8) != theirs[key].view(np.uint8)))
        for key in ours
    )


def logprobs(path: Path) -> np.ndarray:
    with load_model(path) as model:
        return np.array(score(model, TOKENS, fast=False, threads=1).logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("reference", type=Path)
    args = parser.parse_args()
    model, reference = GGUFReader(args.model), GGUFReader(args.reference)
    found = {
        "tensors": len(model.tensors),
        "differing_keys": differing_keys(model, reference),
        "differing_bytes": differing_bytes(model, reference),
        "logprob_error": float(np.abs(logprobs(args.model) - logprobs(args.reference)).mean()),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
