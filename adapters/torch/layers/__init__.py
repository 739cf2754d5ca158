"""Support for recording a model layer by layer: its modules, random draws, sharded tensors and compiled graphs."""
