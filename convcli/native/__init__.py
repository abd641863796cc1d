"""Kernels that are written in Python and compiled for this processor when they are first needed."""
