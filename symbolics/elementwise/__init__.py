"""Arithmetic, logic, casts and `torch.special`: operators that treat each element by itself."""
