"""The dtypes that the installed ml_dtypes has. Its versions for NumPy 1 lack a few rare ones."""

import pytest

from optrace import Unsupported
from optrace.model.dtypes import DTYPES, numpy_dtype


def _is_installed(name):
    try:
        numpy_dtype(name)
    except Unsupported:
        return False
    return True


INSTALLED_DTYPES = [name for name in DTYPES if _is_installed(name)]


def needs_dtype(name):
    """Return a mark that skips a test if the installed ml_dtypes lacks this dtype."""
    return pytest.mark.skipif(name not in INSTALLED_DTYPES, reason=f"needs an ml_dtypes that has {name}")
