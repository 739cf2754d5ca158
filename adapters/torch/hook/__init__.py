"""The options `--hook torch`, which records every op that PyTorch dispatches, and `--hook modules`.

The second records each call of an `nn.Module`, and is in the subpackage `modules`. optrace calls these functions:

- `attach` starts to pass the ops to a recorder, which runs and records them.
- `switch` turns that off or on for one thread, and `unhooked_threads` lists the threads in which it is off.
- `report_steps` reports the events that end a step, which is one turn of the program's main loop.
- `running_module` returns the path of the `nn.Module` that is running, such as `layers.0`.
"""

from . import modules as modules
from .origin import running_module as running_module
from .steps import report_steps as report_steps
from .switching import attach as attach
from .switching import switch as switch
from .switching import unhooked_threads as unhooked_threads
