"""Neighbour search, sampling and the flex operators."""
