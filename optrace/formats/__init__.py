"""Finding and reading test cases in every supported file format: optrace's JSON, JSON suites, goldens and prototxt.

A *suite* is a JSON file of many cases that have no values. A *golden* is a folder with the inputs and the expected
outputs for one case of a suite. A *prototxt* is a case of Cambricon's mlu-ops library.
"""
