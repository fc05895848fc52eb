"""Helpers for TensorFlow's graphs, devices and strategies. They use none of the native ops."""
