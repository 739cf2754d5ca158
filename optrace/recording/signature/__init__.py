"""Finding a call's signature: its op, its tensors' shapes and dtypes, and its other arguments, but no tensor values."""
