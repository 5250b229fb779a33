"""The front end for TorchScript: an interpreter that runs a scripted graph on the example and records what it does."""
