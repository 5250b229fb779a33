"""The operators of `torchvision.ops`."""
