"""Figures of the sliding window, of weights and of networks.

A layer's figure is made in three stages:

1. `scenes` decides what it shows, and returns a `description.Figure`. `exercises` may then leave out its results.
2. `layout` places every part of it, and returns a `drawing.Drawing` for each step of the animation.
3. `files` writes it: as SVG with `drawing`, and as PNG or GIF with `raster`.

`page` writes the same `Figure` as HTML, which the browser lays out, and `playing` shows it in a terminal. `handout`
turns it into a document, which `markdown` and `latex` write.

`filters` draws a layer's weights, and `network_table` and `network_drawing` a network. These have no steps, so they
need no `Figure`: each makes one `Drawing` and one `Handout`.
"""
