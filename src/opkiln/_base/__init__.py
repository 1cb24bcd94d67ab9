"""What every layer uses: errors, settings, the log, and safety among threads and forks."""
