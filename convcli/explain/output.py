"""The width of an integer layer's accumulator."""


def bits_needed(low: int, high: int) -> int:
    """The number of bits that hold every integer from `low` to `high` in two's complement."""
    negative_bits = (~low).bit_length() if low < 0 else 0
    positive_bits = max(high, 0).bit_length()
    return 1 + max(negative_bits, positive_bits)
