"""What a program may do to a right result afterwards. Unlike a fault, an effect needs no recomputing."""
