"""The logs of each pass."""
