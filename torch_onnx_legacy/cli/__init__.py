"""The command line. Only `export` and `ops` import torch, and only once their arguments have been read."""
