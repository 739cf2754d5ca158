"""Applies the `--hook` and `--patch` options of `optrace run` in every Python process of the program.

`--hook` records all the ops of a framework, and `--patch` records the functions of a module that match a pattern.
Python imports a module of this name as it starts, and `optrace run` puts this folder first on PYTHONPATH.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

# The program must see the same `sys.path` as it would under plain Python.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]

# This file may hide another `sitecustomize` module of the Python installation, so run that module too.
_this_module = sys.modules.pop(__name__)
with suppress(ModuleNotFoundError):
    import_module(__name__)
sys.modules.setdefault(__name__, _this_module)

if find_spec("optrace"):  # a child process may run another Python, in which optrace is not installed
    import_module("optrace.recording.patching").install_from_environment()
