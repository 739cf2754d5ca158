"""GPT-2 in NumPy, with its own names and layouts. Its only optrace is `tap`.

    python port.py FOLDER [BUG]

FOLDER has what original.py saved. Unlike the original, the port has no batch axis, keeps features before tokens, has
`q` apart from a fused `kv`, splits both into heads, and computes logits for the last token only.
"""

import math
import sys

import numpy as np

from optrace import tap

# Each planted bug, and the block that has it.
BUGS = {"eps": 0, "mask": 1, "gelu": 2, "scale": 3, "transpose": 4, "bias": 5}


def has_bug(name, block):
    return sys.argv[2:] == [name] and BUGS[name] == block


def load_block(saved, block):
    """Return one block's weights. Each matrix is [out, in], and has its bias as one more column."""

    def matrix(name):
        return np.vstack([saved[f"h.{block}.{name}.weight"], saved[f"h.{block}.{name}.bias"]]).T

    def norm(name):
        return saved[f"h.{block}.{name}.weight"], saved[f"h.{block}.{name}.bias"]

    qkv = matrix("attn.c_attn")
    width = len(qkv) // 3
    weights = {"q": qkv[:width], "kv": qkv[width:], "mix": matrix("attn.c_proj")}
    weights |= {"up": matrix("mlp.c_fc"), "down": matrix("mlp.c_proj"), "pre": norm("ln_1"), "mid": norm("ln_2")}
    if has_bug("transpose", block):
        weights["mix"][:, :-1] = weights["mix"][:, :-1].T.copy()
    if has_bug("bias", block):
        weights["down"][:, -1] = 0
    return weights


def project(matrix, x):
    return matrix[:, :-1] @ x + matrix[:, -1:]


def normalise(x, gain, shift, eps=1e-5):
    return (x - x.mean(0)) / np.sqrt(x.var(0) + eps) * gain[:, None] + shift[:, None]


def gelu(x, block):
    if has_bug("gelu", block):  # the exact GELU, where GPT-2 has the tanh approximation
        return x * (1 + np.vectorize(math.erf, otypes=[x.dtype])(x / math.sqrt(2))) / 2
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def attend(x, weights, heads, block):
    width, length = x.shape
    q = tap(f"b{block}/q", project(weights["q"], x).reshape(heads, -1, length))
    k, v = tap(f"b{block}/kv", project(weights["kv"], x).reshape(2, heads, -1, length))
    head_width = width // heads + 1 if has_bug("scale", block) else width // heads
    scores = np.einsum("hdq,hdk->hqk", q, k) / math.sqrt(head_width)
    is_visible = np.tri(length, k=1 if has_bug("mask", block) else 0, dtype=bool)
    odds = np.exp(np.where(is_visible, scores - scores.max(-1, keepdims=True), -np.inf))
    mixed = np.einsum("hqk,hdk->hdq", odds / odds.sum(-1, keepdims=True), v)
    return project(weights["mix"], mixed.reshape(width, length))


def run_block(x, weights, heads, block):
    eps = 1e-6 if has_bug("eps", block) else 1e-5
    x = x + tap(f"b{block}/attention", attend(normalise(x, *weights["pre"], eps), weights, heads, block))
    hidden = gelu(project(weights["up"], normalise(x, *weights["mid"])), block)
    return tap(f"b{block}/out", x + tap(f"b{block}/ffn", project(weights["down"], hidden)))


def predict(saved):
    tokens = saved["tokens"]
    vocabulary = saved["wte.weight"]
    x = tap("embedded", (vocabulary[tokens] + saved["wpe.weight"][: len(tokens)]).T)
    for block in range(sum(name.endswith("ln_1.weight") for name in saved)):
        x = run_block(x, load_block(saved, block), int(saved["heads"]), block)
    last = normalise(x, saved["ln_f.weight"], saved["ln_f.bias"])[:, -1]
    return tap("scores", vocabulary @ last)


if __name__ == "__main__":
    print("next token:", predict(np.load(f"{sys.argv[1]}/gpt2.npz")).argmax())
