"""Starts and ends a job's processes."""
