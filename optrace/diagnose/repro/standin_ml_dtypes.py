"""Shipped as `ml_dtypes`: the real types if they are installed, and else records that only hold the bits."""

from importlib import import_module
from typing import Any

import numpy as np

from optrace.model.dtypes import DTYPES


def __getattr__(name: str) -> Any:
    if name not in DTYPES:
        raise AttributeError(name)
    try:
        return getattr(import_module("ml_dtypes"), name)
    except (ImportError, AttributeError):
        return np.dtype([(name, f"u{DTYPES[name].size}")])
