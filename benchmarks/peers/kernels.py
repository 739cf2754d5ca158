"""The op that both tools record and replay."""


def add(x, y):
    return x + y
