"""Capture: seeing a running program's calls of ops, and writing them down as cases or log lines.

The modules at this level load while capture is off, so they import only the standard library. The exceptions are
`patching` and `json_log`, which load on demand, as do the subpackages.
"""
