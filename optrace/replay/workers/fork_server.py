"""Settings for the fork server, the process that imports a framework once and then forks each worker.

Only that process imports this module, and it does so first. A framework has a great many objects, and none of them is
garbage. Without these settings, a third of the server's work for PyTorch is the garbage collector visiting them.
"""

import atexit
import gc
import os

gc.disable()
os.register_at_fork(after_in_child=gc.enable)
atexit.register(gc.freeze)  # Python collects once more as it exits, and passes over frozen objects.
