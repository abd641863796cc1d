"""What a photo says about its making: reading it, and choosing what an output gets."""
