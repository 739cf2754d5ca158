"""Faulty kernels that pass an ordinary replay, each with a fixed twin, for measuring `optrace stress`.

A model wrote the kernels and chose each one's family, so the collection is model-labelled. An address in a kernel's
docstring is a public report of the same mechanism. No code comes from those reports.
"""

import os

# Triton reads this as it is imported. Its interpreter runs kernels on the CPU.
os.environ["TRITON_INTERPRET"] = "1"
