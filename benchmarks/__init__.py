"""Measurements that anyone can rerun. README.md lists the commands."""

import os

# Else ONNX Runtime and NNCF upload usage events, and the time for that would count against them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("NNCF_CI", "1")
