"""The `g` that builds ONNX nodes, each checked against the opset and given its dtype and shape. It knows no ATen."""
