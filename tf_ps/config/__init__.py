"""A table's schema and policy."""
