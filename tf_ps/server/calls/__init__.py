"""A request's way from the network to the tables."""
