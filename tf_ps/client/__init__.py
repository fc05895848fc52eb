"""Where tables live: in this process, or on servers."""
