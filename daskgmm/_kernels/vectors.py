"""The most float64 values in a register and in a vector, on any processor.

Arrays that are padded to these sizes suit the kernels wherever they run.
"""

LANES = 8
WIDTH = 32
