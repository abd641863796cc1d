"""Figures of the sliding window.

A figure is made in three stages:

1. `scenes` decides what it shows, and returns a `description.Figure`.
2. `layout` places every part of it, and returns a `drawing.Drawing` for each step of the animation.
3. `files` writes it: as SVG with `drawing`, and as PNG or GIF with `raster`.

`page` writes the same `Figure` as HTML, which the browser lays out, and `playing` shows it in a terminal.
`filters` draws a layer's weights, and needs no `Figure`.
"""
