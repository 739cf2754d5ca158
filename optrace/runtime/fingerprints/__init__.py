"""Computing the fingerprint of a tensor's values, on the host or on the tensor's own device."""
