"""Declarations as pure data."""
