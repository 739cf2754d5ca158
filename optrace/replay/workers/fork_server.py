"""Settings for the fork server, the process that imports a framework once and then forks each worker.

Only that process imports this module, and it does so before any framework. A framework has a great many objects, and
none of them is garbage. Without these settings, the garbage collector causes a third of the server's work for PyTorch.
"""

import atexit
import gc
import os

gc.disable()
os.register_at_fork(after_in_child=gc.enable)
atexit.register(gc.freeze)  # Python collects once more as it exits, but it skips frozen objects.
