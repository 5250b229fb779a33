"""The front end for `torch.export`, and the reader of FX graphs, which PyTorch's decompositions also go through."""
