"""What ties the lookups of one training step to its update."""
