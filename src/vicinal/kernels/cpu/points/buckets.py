"""Size buckets, which let ragged batches of similar sizes share cached launches."""


def round_up_to_bucket(size: int) -> int:
    """The next number with at most four significant bits, which exceeds `size` by less than 1/8."""
    return size + -size % (1 << (size >> 4).bit_length())
