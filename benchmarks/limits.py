"""The best and the worst case for int8 on this CPU: a chain of convolutions, and a MatMul too small to gain."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import onnx
import onnxruntime

import quantkit
from benchmarks.graphs import conv_chain, matmul_chain, noise
from benchmarks.markdown import print_machine, print_table
from benchmarks.runtimes import open_runner, seconds_in_turns
from benchmarks.workspace import folder

CASES = {
    "Eight Conv+Relu, 64 channels, 56x56": (conv_chain, 8, (1, 64, 56, 56)),
    "One 4x4 MatMul": (matmul_chain, 1, (4, 4)),
}


def kernels(model: Path) -> str:
    """What the runtime runs, after its own rewrites."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(model.with_stem("optimized"))
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
    return ", ".join(f"{count} {name}" for name, count in Counter(node.op_type for node in nodes).items())


def rows(home: Path) -> Iterator[Sequence[object]]:
    for label, (build, layers, shape) in CASES.items():
        model, out, samples = build(home / "float.onnx", layers, shape), home / "int8.onnx", [*noise(shape, 32)]
        result = quantkit.quantize(model, samples, progress=False)
        result.save(out)
        before, after = seconds_in_turns([partial(open_runner(file, 1), samples[0]) for file in (model, out)])
        warnings = " ".join(result.report.warnings) or "none"
        yield label, kernels(out), f"{before / after:.2f}x", f"{result.report.speedup:.2f}x", warnings


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine("onnxruntime")
    with tempfile.TemporaryDirectory(dir=folder()) as home:
        print_table(("Model", "Kernels", "Speed-up", "By the report", "The report's warnings"), rows(Path(home)))


if __name__ == "__main__":
    main()
