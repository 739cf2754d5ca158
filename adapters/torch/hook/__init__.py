"""`--hook torch`, which records every op that passes through PyTorch's dispatcher."""

from .mode import attach as attach
