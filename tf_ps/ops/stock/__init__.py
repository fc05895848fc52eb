"""Graphs of stock ops alone, which an export can hold."""
