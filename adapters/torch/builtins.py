"""ATen ops, which replay without a module of the user's."""


def owns(op: str) -> bool:
    return False
