"""`--hook modules`, which records each call of an `nn.Module` as an op that is named after the module's class."""

from .calls import attach as attach
