"""The families of stress. Each is a module whose `attempts` yields derived calls, the likeliest to fail first.

An *attempt* is one derived call, or one sequence of calls, on which the kernel is judged.
"""
