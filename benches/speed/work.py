"""The multiply-adds and the bytes of a forward pass, counted from a model's shapes.

Norms, activations and the softmax are left out, and so is the unpacking of weights.
"""

from dataclasses import dataclass

from speed.header import Header

TABLES = {"token_embd.weight", "per_layer_token_embd.weight"}  # looked up, not multiplied
STATE_BYTES = 2  # of a key's or a value's element
GEMMA3_PERIOD = 6  # every sixth layer sees all, and no key says so


@dataclass(frozen=True)
class Work:
    int8: float = 0  # multiply-adds with quantized weights
    floats: float = 0  # the others, mostly attention's
    bytes: float = 0  # that must come from memory

    def __add__(self, other: "Work") -> "Work":
        return Work(self.int8 + other.int8, self.floats + other.floats, self.bytes + other.bytes)

    def __mul__(self, times: float) -> "Work":
        return Work(self.int8 * times, self.floats * times, self.bytes * times)


def prompt_work(model: Header, tokens: int, depth: int = 0) -> Work:
    """A prompt that follows `depth` tokens, in one pass, with logits for its last token only."""
    return matrices(model, tokens, outputs=1) + state(model, tokens, depth)


def generation_work(model: Header, tokens: int, depth: int = 0, requests: int = 1) -> Work:
    """`tokens` for each of several requests, which share each pass."""
    step = matrices(model, requests, outputs=requests)
    return sum((step + state(model, 1, depth + done) * requests for done in range(tokens)), Work())


def matrices(model: Header, tokens: int, outputs: int) -> Work:
    output = "output.weight" if "output.weight" in model.tensors else "token_embd.weight"
    total = Work()
    for name, tensor in model.tensors.items():
        if len(tensor.shape) < 2 or (name in TABLES and name != output):
            continue
        used = 1.0
        if "_exps" in name:
            used = model.keys["expert_used_count"] / model.keys["expert_count"]
        layer = int(name.split(".")[1]) if name.startswith("blk.") else 0
        few = name == output or only_reads(model, layer)
        products = tensor.weights * used * (outputs if few else tokens)
        # An expert is read if any token chooses it, and tokens are taken to choose at random.
        read = tensor.bytes * (1 - (1 - used) ** tokens)
        total += Work(products, 0, read) if tensor.quantized else Work(0, products, read)
    return total


def state(model: Header, tokens: int, depth: int) -> Work:
    """The work of attention and of recurrent layers, for one request."""
    total = Work()
    for layer in range(model.keys["block_count"]):
        if merge := model.tensors.get(f"blk.{layer}.attn_output.weight"):
            queries = merge.shape[0]
            heads = of_layer(model, "attention.head_count", layer)
            keys = queries // heads * (of_layer(model, "attention.head_count_kv", layer) or heads)
            reach = window(model, layer) or depth + tokens
            first = tokens - 1 if only_reads(model, layer) else 0
            seen = sum(min(depth + token + 1, reach) for token in range(first, tokens))
            held = min(depth, reach) + tokens
            # Both are doubled: once for the keys, and once for the values.
            total += Work(floats=2 * queries * seen, bytes=2 * keys * held * STATE_BYTES)
        elif f"blk.{layer}.ssm_out.weight" in model.tensors:
            # The delta rule recalls, updates and reads a matrix of F32.
            cells = model.keys["ssm.inner_size"] * model.keys["ssm.state_size"]
            total += Work(floats=3 * cells * tokens, bytes=4 * cells)
    return total


def only_reads(model: Header, layer: int) -> bool:
    """Whether a layer stores no state, so that only the tokens with logits need it."""
    return bool(
        layer >= model.keys["block_count"] - model.keys.get("attention.shared_kv_layers", 0)
    )


def of_layer(model: Header, key: str, layer: int) -> int:
    value = model.keys.get(key, 0)
    return int(value[layer] if isinstance(value, list) else value)


def window(model: Header, layer: int) -> int | None:
    if model.keys["general.architecture"] == "gemma3":
        slides = (layer + 1) % GEMMA3_PERIOD
    else:
        slides = of_layer(model, "attention.sliding_window_pattern", layer)
    return model.keys.get("attention.sliding_window") if slides else None
