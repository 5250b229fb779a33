"""Runs TorchScript on the example, statement by statement, and records it into the trace's source graph."""
