"""optrace beside its peers."""
