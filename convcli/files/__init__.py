"""Reading and writing arrays: NumPy files, raw bytes, text matrices and test vectors for hardware."""
