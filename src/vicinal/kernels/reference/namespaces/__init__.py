"""The array operations of each framework, with its native convolution, on which the reference implementations run."""
