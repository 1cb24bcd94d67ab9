"""Windows and macOS: their libraries are built on Linux, and only loaded there."""
