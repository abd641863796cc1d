"""Looking inside a network: the matrices of each layer, one value worked out, and every stage as an array."""
