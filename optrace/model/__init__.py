"""The data types that describe a recorded call, and the protocols that adapters implement. Nothing here does I/O."""
