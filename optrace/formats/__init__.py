"""Finding and reading cases in every supported file format: optrace's JSON, JSON suites, goldens and prototxt."""
