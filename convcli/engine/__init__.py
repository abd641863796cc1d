"""Arrays in, arrays out, tile by tile on all cores. Every array here is (N, C, ...). Start with im2col.py."""
