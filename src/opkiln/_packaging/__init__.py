"""Wheels that carry sources and prebuilt libraries."""
