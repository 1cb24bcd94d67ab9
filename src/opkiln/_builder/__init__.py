"""Makes libraries. A warm load imports nothing from here."""
