"""Holds an exported graph against PyTorch. A report starts from that graph, so it would never show a wrong export."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from quantkit.model.arithmetic import Array

MOST_ERROR = 0.01  # 40 dB. A sound export has about 100.


def answers_of(
    graph: Path, feeds: Mapping[str, Array], outputs: Sequence[str] | None, sizes: Mapping[str, int]
) -> list[Array]:
    """An input that is not fed is a cache, and empty. `sizes` are those of its named axes."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # it runs once
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    given = {}
    for port in session.get_inputs():
        empty = [1, *(size if isinstance(size, int) else sizes.get(size, 0) for size in port.shape[1:])]
        given[port.name] = feeds[port.name] if port.name in feeds else np.zeros(empty, np.float32)
    answers: list[Array] = session.run(outputs, given)
    return answers


def relative_error(wanted: Array, found: Array) -> float:
    if wanted.shape != found.shape:
        return np.inf
    finite = np.isfinite(wanted)
    wanted, found = wanted[finite].astype(np.float64), found[finite].astype(np.float64)
    return float(np.linalg.norm(found - wanted) / max(float(np.linalg.norm(wanted)), 1e-3))
