"""The picture formats. Each has a module with `read` and `write`, which is imported only when a file needs it.

`read` returns (N, H, W, C) pixels and a `PictureInfo`. `write` takes the same, and a quality, which
lossless formats ignore.
"""
