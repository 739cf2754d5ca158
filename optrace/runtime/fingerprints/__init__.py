"""Computing the fingerprint of a tensor's values, on the host or on the tensor's own device.

A fingerprint is a few numbers that stand for the values, such as their norm and a hash.
"""
