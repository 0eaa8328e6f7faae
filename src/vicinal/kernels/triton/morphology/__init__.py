"""Dilation, erosion and their gradients."""
