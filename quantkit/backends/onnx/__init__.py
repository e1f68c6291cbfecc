"""The backend for ONNX models."""
