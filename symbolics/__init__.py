"""PyTorch's operators in terms of ONNX's: a folder for each subject, and a file for each family of operators."""
