"""Files in and out: pictures, tensors, text matrices and test vectors."""
