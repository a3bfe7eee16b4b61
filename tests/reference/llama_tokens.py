"""What llama.cpp makes of some texts and tokens.

Reads {"model": PATH, "pre": NAME or null, "special": BOOL, "texts": [...]} on standard input.
"pre" replaces the file's pre-tokenizer; "special" reads control tokens. BOS is never added.
Writes {"ids": a list for each text, "pieces": the bytes of each token, "ends": [...]}.
"""

import ctypes
import json
import sys

import llama_cpp as lc


def load_vocabulary(path: str, pre: str | None) -> lc.llama_vocab_p:
    params = lc.llama_model_default_params()
    params.vocab_only = True
    # The list ends at the first entry whose key is empty.
    overrides = (lc.llama_model_kv_override * 2)()
    if pre is not None:
        overrides[0].key = b"tokenizer.ggml.pre"
        overrides[0].tag = lc.LLAMA_KV_OVERRIDE_TYPE_STR
        overrides[0].value.val_str = pre.encode()  # type: ignore[union-attr]
        params.kv_overrides = overrides
    model = lc.llama_model_load_from_file(path.encode(), params)
    vocabulary = lc.llama_model_get_vocab(model) if model else None
    if not vocabulary:
        sys.exit(f"llama.cpp cannot load {path}")
    return lc.llama_vocab_p(vocabulary)


def encode(vocabulary: lc.llama_vocab_p, text: str, special: bool) -> list[int]:
    data = text.encode()
    ids = (lc.llama_token * (4 * len(data) + 8))()
    count = lc.llama_tokenize(vocabulary, data, len(data), ids, len(ids), False, special)
    return list(ids[:count])


def piece(vocabulary: lc.llama_vocab_p, token: int) -> list[int]:
    buffer = ctypes.create_string_buffer(1024)
    length = lc.llama_token_to_piece(vocabulary, token, buffer, len(buffer), 0, False)
    return list(buffer.raw[:length])


def main() -> None:
    job = json.load(sys.stdin)
    vocabulary = load_vocabulary(job["model"], job["pre"])
    tokens = range(lc.llama_vocab_n_tokens(vocabulary))
    answer = {
        "ids": [encode(vocabulary, text, job["special"]) for text in job["texts"]],
        "pieces": [piece(vocabulary, token) for token in tokens],
        "ends": [token for token in tokens if lc.llama_vocab_is_eog(vocabulary, token)],
    }
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
