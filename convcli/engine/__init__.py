"""Arrays in, arrays out, tile by tile on all cores. Every array here is indexed (N, C, H, W)."""
