"""The kernels, in a module for each language or subject. The runner finds every module in this folder."""
