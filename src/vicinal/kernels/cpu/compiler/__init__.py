"""Compiles Python functions with explicit vectors to machine code."""
