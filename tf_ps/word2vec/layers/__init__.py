"""Output layers whose weights are a table's rows."""
