"""The *families* of a stress test. Each is one way to derive calls from a recorded one, such as changing its sizes.

Each family is a module with a function `attempts`. That yields the calls, or sequences of calls, to judge the kernel
on. Those that are likeliest to fail come first.
"""
