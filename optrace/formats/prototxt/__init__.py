"""Reading and writing prototxt files: the test cases of Cambricon's mlu-ops library, in protobuf's text format."""
