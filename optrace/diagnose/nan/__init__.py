"""Finding the call at which a NaN or an Inf began, while passing over infinities that are there on purpose."""
