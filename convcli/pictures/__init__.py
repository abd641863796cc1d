"""What a picture adds around a network: alpha beside its colours, and tones for its pixels."""
