"""Keeps a server's tables in a directory, so that it can be killed and lose nothing."""
