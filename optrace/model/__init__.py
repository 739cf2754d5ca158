"""The data types that describe a recorded call, and the protocols through which optrace uses a framework.

Nothing here does I/O.
"""
