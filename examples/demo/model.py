"""A small transformer in NumPy that reads a text. Its ops are decorated, so GEN_CASE=2 records them."""

import numpy as np

import optrace

TEXT = """A kernel is wrong, but only inside a real model.
Record the calls of that run, and you have its test cases.
Then replay them, with no model in the way."""
WIDTH, HEADS, LAYERS = 64, 4, 2


@optrace.op(args={"ids": optrace.Arg(real=True, range=(0, 256))})
def embed(table, ids):
    return table[ids]


@optrace.op
def rms_norm(x, weight, eps=1e-6):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight


@optrace.op
def matmul(a, b):
    return a @ b


@optrace.op
def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


@optrace.op
def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3)))


def attention(x, layer):
    length = len(x)
    q, k, v = matmul(x, layer["qkv"]).reshape(length, 3, HEADS, -1).transpose(1, 2, 0, 3)
    future = np.triu(np.full((length, length), -np.inf, np.float32), 1)
    weights = softmax(matmul(q, k.transpose(0, 2, 1)) / q.shape[-1] ** 0.5 + future)
    return matmul(matmul(weights, v).transpose(1, 0, 2).reshape(length, WIDTH), layer["out"])


def predict(ids, table, layers):
    x = embed(table, ids)
    for layer in layers:
        x = x + attention(rms_norm(x, layer["gain"]), layer)
        x = x + matmul(gelu(matmul(rms_norm(x, layer["gain"]), layer["up"])), layer["down"])
    return softmax(matmul(x, table.T))


def main():
    rng = np.random.default_rng(0)

    def weights(*shape):
        return rng.standard_normal(shape, np.float32) / shape[0] ** 0.5

    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    table = weights(256, WIDTH)
    layers = [
        {name: weights(*shape) for name, shape in shapes.items()} | {"gain": 1 + weights(WIDTH)} for _ in range(LAYERS)
    ]
    for line in TEXT.splitlines():
        ids = np.frombuffer(line.encode(), np.uint8)
        loss = -np.log(predict(ids[:-1], table, layers)[np.arange(len(ids) - 1), ids[1:]]).mean()
        print(f"loss {loss:.4f}  {line}")


if __name__ == "__main__":
    main()
