"""The command line: options, thin commands, and one error boundary."""
