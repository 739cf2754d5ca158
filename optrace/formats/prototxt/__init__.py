"""The prototxt cases of Cambricon's mlu-ops."""
