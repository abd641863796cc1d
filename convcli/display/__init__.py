"""What people and scripts read: summaries, tables and JSON. Only this package imports rich."""
