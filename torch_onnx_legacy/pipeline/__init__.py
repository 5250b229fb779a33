"""Calls the stages in turn (`stages.py`), and holds the `ONNXProgram` that they give."""
