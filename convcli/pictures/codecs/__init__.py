"""The picture formats, each read and written in its own module, which is loaded only when a file needs it."""
