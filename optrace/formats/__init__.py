"""Finding and reading cases in every supported file format: optrace's JSON, JSON suites, goldens and prototxt.

A *suite* is a JSON file of many cases that have no values. A *prototxt* is a case of Cambricon's mlu-ops library.
"""
