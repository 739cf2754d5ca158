"""`--hook torch`, which records every op that passes through PyTorch's dispatcher, and `--hook modules`.

`attach` starts passing ops to the recorder. `switch` turns that off and on for one thread, and `unhooked_threads` lists
the threads where it is off. `report_steps` reports the events that end a turn of the program's main loop.
`running_module` gives the path of the `nn.Module` that is running.
"""

from . import modules as modules
from .origin import running_module as running_module
from .steps import report_steps as report_steps
from .switching import attach as attach
from .switching import switch as switch
from .switching import unhooked_threads as unhooked_threads
