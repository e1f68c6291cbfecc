"""Gets from a checkpoint, a hub id, a PyTorch module or a .pt2 file to ONNX, by their makers' own exporters."""
