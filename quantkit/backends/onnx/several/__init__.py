"""Several ONNX graphs as one model: the files of a folder, and the branches of a merged decoder."""
