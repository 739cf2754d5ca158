"""`--hook torch`, which records every op that passes through PyTorch's dispatcher, and `--hook modules`."""

from . import modules as modules
from .mode import attach as attach
from .origin import running_module as running_module
from .steps import report_steps as report_steps
from .switching import switch as switch
