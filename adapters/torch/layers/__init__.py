"""What is needed to follow a model layer by layer: modules, their random draws, sharded tensors and compiled graphs."""
