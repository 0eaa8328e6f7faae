"""Dilation, erosion, reconstruction and their gradients."""
