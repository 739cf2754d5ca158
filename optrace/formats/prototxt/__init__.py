"""Reading and writing the prototxt cases of Cambricon's mlu-ops, which are in protobuf's text format."""
