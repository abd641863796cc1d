"""Kernels that are written in Python, and compiled for this processor on first use. Start with llvm.py."""
