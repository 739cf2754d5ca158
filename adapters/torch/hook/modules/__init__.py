"""The option `--hook modules`, which records each call of an `nn.Module`, under the name of the module's class."""

from .calls import attach as attach
