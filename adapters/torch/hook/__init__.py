"""`--hook torch`, which records every op that passes through PyTorch's dispatcher, and `--hook modules`."""

from . import modules as modules
from .mode import attach as attach
