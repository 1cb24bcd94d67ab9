"""Fast headers: lean overlays and precompiled headers."""
