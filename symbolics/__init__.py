"""PyTorch's operators in terms of ONNX's, a file for each family. The registry imports every file here."""
