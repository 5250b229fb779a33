"""Matrix products and `torch.linalg`."""
