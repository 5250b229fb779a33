"""The front end of `convert`: the nodes of an existing ONNX file become calls of the builder. Start at `walk.py`."""
