"""The default front end: runs the model under PyTorch's tracer, with torch patched where that would lose something."""
