"""Neighbor search, sampling and the flex operators."""
