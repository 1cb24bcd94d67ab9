"""Puts a resolved library into this process, and runs its hooks. `registry.load` is the way in."""
