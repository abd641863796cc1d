"""Layers joined into a graph, and running it forward and backward."""
