"""Capture: intercepting a running program's calls of ops, and writing them down as case files or log lines.

Most modules at this level are imported even while capture is off, so they use no library but the standard one.
`patching` and `json_log` need other libraries, and are imported on demand. So is the code that describes calls and
writes them down.
"""
