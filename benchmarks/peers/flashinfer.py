"""FlashInfer's logger, without the rest of that package, which needs a GPU."""

import contextlib
import importlib.util
import io
import os
from pathlib import Path


def api_logging(level, folder):
    """A fresh copy of the module, since it reads its settings as it loads. All copies share one logger."""
    os.environ.update(
        FLASHINFER_LOGLEVEL=str(level),
        FLASHINFER_LOGDEST=str(folder / "flashinfer.log"),
        FLASHINFER_DUMP_DIR=str(folder / "dumps"),
        FLASHINFER_DUMP_MAX_COUNT=str(10**9),
    )
    path = Path(importlib.util.find_spec("flashinfer").origin).with_name("api_logging.py")
    spec = importlib.util.spec_from_file_location("api_logging", path)
    module = importlib.util.module_from_spec(spec)
    with contextlib.redirect_stdout(io.StringIO()):
        spec.loader.exec_module(module)
    return module
