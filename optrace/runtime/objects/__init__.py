"""Arguments that are recorded by their attributes: which objects qualify, and how they are rebuilt at replay."""
