"""Looking inside a job: one cell worked out, every stage as an array, and why another result differs."""
