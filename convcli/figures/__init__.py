"""Figures of the sliding window.

`scenes` makes one `description` from a trace, through `gathering`, `transposed` or `gradients`. `layout` turns that
into a `drawing`, which `svg`, `raster` and `page` write out.
`playing` shows the same description in a terminal.
"""
