"""What runs an op: back end selection, prepared calls, allocation and thread settings."""
