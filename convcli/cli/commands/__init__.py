"""One module for each group of commands. None of them loads numpy before it runs."""
