"""Ten planted bugs, each found in a large case, for `optrace reduce` and `optrace repro`."""
