"""Formats whose values have names and types. Each becomes `Cells`, and so has the keys of a CSV."""
