"""Stand-ins for the loaders that the frameworks ship."""
