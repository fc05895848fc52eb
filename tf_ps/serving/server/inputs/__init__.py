"""From raw feature values to a network's tensors."""
