import compileall
import os

import pytest
from hypothesis import HealthCheck, settings

from device_support import accelerator, device, register_sim_if_needed, sim  # noqa: F401 (the fixtures)
from optrace.recording import summary
from slow_support import starts_a_process
from support import ROOT

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Compile the sources once. Under PYTHONDONTWRITEBYTECODE, every process that a test starts would do it again."""
    for folder in ("optrace", "adapters", "tests/sim_device"):
        compileall.compile_dir(ROOT / folder, quiet=2)


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses among the tests
def pytest_collection_modifyitems(items):
    for test in items:
        if isinstance(test, pytest.Function) and starts_a_process(test):
            test.add_marker("slow")


def pytest_collection_finish(session):
    register_sim_if_needed(session.items)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, with no capture settings from outside."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("GEN_CASE", "JSON_PATH"))]:
        monkeypatch.delenv(name)
    yield
    summary.cancel()  # no exit summary for the test session itself
