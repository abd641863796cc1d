"""Layers: a description is bound to an input, which checks everything, and the bound step runs the engine."""
