"""`--hook torch`, which records every op that passes through PyTorch's dispatcher, and `--hook modules`."""

from . import modules as modules
from .origin import running_module as running_module
from .steps import report_steps as report_steps
from .switching import attach as attach
from .switching import switch as switch
from .switching import unhooked_threads as unhooked_threads
