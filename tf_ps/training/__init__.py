"""Models that train tables, and their export."""
