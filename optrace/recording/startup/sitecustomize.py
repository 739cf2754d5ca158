"""`optrace run` puts this folder first on PYTHONPATH, so every Python process of the program starts here."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]

# The installation may have a sitecustomize of its own, which this one hides.
_this = sys.modules.pop(__name__)
with suppress(ModuleNotFoundError):
    import_module(__name__)
sys.modules.setdefault(__name__, _this)

if find_spec("optrace"):  # a child may be another Python, which does not have it
    import_module("optrace.recording.patching").install_from_environment()
