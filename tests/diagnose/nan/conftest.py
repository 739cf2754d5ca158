"""Each test of `optrace log --nan` records its own calls, with their values."""

import pytest

import optrace


@pytest.fixture(autouse=True)
def capturing(own_folder):
    with optrace.capture(2, dir="."):
        yield
