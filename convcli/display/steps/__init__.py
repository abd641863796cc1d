"""One layer as a learner follows it: input, col, product, output; then the same way back."""
