"""What the commands make of a model: built from flags, trained, saved and applied."""
