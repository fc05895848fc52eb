"""The `tf-ps` command: argument parsing and printing."""
