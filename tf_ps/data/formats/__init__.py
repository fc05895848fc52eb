"""From the bytes of each format to examples."""
