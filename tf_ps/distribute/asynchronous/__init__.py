"""Asynchronous training, in which the servers also keep the dense weights."""
