"""Finding the function that implements an op, and passing a case's arguments to it."""
