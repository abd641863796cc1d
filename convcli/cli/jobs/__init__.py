"""Carrying a command out: planning its files, computing, writing and reporting, for one input or many."""
