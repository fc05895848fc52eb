"""Models that train tables, and their training step."""
