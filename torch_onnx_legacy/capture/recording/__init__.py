"""The state of a running trace, which the tracer's patches and the TorchScript interpreter both add nodes to."""
