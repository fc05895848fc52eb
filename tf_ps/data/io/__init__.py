"""From paths and URLs to blocks of bytes or text."""
