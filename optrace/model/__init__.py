"""What a case is: dtypes, descriptors, hints, the mask and the adapter protocols. No I/O."""
