"""The same ops in NumPy. Each claim is a mask, and so covers both spellings."""

import numpy as np

import optrace

optrace.implements("*_and", framework="numpy")(np.logical_and)
optrace.implements("*_or", framework="numpy")(np.logical_or)
optrace.implements("*_xor", framework="numpy")(np.logical_xor)
optrace.implements("*_not", framework="numpy")(np.logical_not)
