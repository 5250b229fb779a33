"""Makes a finished float model smaller, for `precision=`: each form copies the graph and changes some nodes."""
