"""Capture: the decorator, settings, the recorder, log events and patching."""
