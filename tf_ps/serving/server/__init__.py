"""The prediction server behind `tf-ps serve`."""
