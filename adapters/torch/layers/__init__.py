"""What the adapter needs to follow a model layer by layer: modules, their sharded tensors, and compiled graphs."""
