"""The handle that users hold."""
