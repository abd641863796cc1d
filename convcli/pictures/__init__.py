"""Pictures: decoding them without loss, turning results into pixels, and encoding those."""
