"""Making new inputs for a recorded call that keep the properties on which the op may rely, such as sorted indices."""
