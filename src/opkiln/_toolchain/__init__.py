"""Compilers: which ones the environment asks for, and what they turn out to be."""
