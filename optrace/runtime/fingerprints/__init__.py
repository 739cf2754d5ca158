"""Computing the fingerprint of a tensor's values, on the CPU or on the tensor's own device.

A fingerprint is a few statistics of the values, such as their norm and a hash. It is logged in place of the values.
"""
