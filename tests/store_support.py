"""Reading cases that must be refused."""

from pathlib import Path

import pytest

import optrace

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 8000\n"


def refusal(path):
    with pytest.raises(optrace.CaseError) as caught:
        optrace.check(optrace.load(path)[0], lambda x: x)
    assert Path(path).name in str(caught.value)
    return str(caught.value)
