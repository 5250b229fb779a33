"""An export's options, and the profiles of the runtimes that it can target."""
