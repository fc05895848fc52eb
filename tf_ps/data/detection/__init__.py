"""Works out a layout from the beginning of the files."""
