"""A call's arguments and results as the file's inputs and outputs: their nesting, names and dynamic axes."""
