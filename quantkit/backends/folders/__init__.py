"""Folders of ONNX graphs with their side files, as Optimum, transformers.js and ONNX Runtime GenAI lay them out."""
