"""Convolution and pooling in NumPy, one tile at a time on all cores. Read convcli/im2col.py first.

Every array here is indexed as (N, C, ...), whatever its order in memory.
"""
