"""Code that both recording and replay need in order to work with a program's own objects, such as its tensors.

It finds the plugin for each framework, turns a call's arguments into JSON, and rebuilds them from that JSON.
"""
