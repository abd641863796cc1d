"""The Python API: thin callers of the same layers that the commands use."""
