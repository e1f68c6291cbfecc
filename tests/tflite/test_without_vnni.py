"""LiteRT's kernels do not saturate on an x86 CPU without VNNI, so the target bounds no weights."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.tflite.nets import Net, quantize, run

# Under valgrind a program sees AVX2 only.
_SCRIPT = """
import sys
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
results = []
for path in sys.argv[1:]:
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        runtime = Interpreter(path, experimental_op_resolver_type=resolver)
        runtime.allocate_tensors()
        runtime.set_tensor(runtime.get_input_details()[0]["index"], np.load("x.npy"))
        runtime.invoke()
        results += [runtime.get_tensor(port["index"]) for port in runtime.get_output_details()]
np.savez("results.npz", *results)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 kernels add pairs in 16 bits")
@pytest.mark.skipif(not shutil.which("valgrind") and not os.environ.get("CI"), reason="needs valgrind")
def test_the_largest_codes_give_the_same_answers(tmp_path):
    net = Net()
    x = net.input((1, 4, 4, 64))
    rows = net.reshape(x, 1, 16, 64)
    model = net.build(
        net.conv(x, weights=np.ones((16, 3, 3, 64))),
        net.conv(x, weights=np.ones((16, 1, 1, 64))),
        net.op(
            "DEPTHWISE_CONV_2D",
            x,
            np.ones((1, 3, 3, 64)),
            np.zeros(64),
            table="DepthwiseConv2D",
            strideH=1,
            strideW=1,
            depthMultiplier=1,
        ),
        net.op(
            "TRANSPOSE_CONV", [1, 8, 8, 16], np.ones((16, 2, 2, 64)), x, table="TransposeConv", strideH=2, strideW=2
        ),
        net.dense(x, weights=np.ones((16, 64))),
        net.op("BATCH_MATMUL", rows, rows, table="BatchMatMul", adjY=True),
    )
    sample = [np.ones(x.dims, np.float32)]
    np.save(tmp_path / "x.npy", sample[0])
    expected = []
    for name, settings in {"static": {"integer_only": True}, "dynamic": {"mode": "dynamic"}}.items():
        quantized = quantize(model, [tuple(sample)], equalize=False, smooth=False, **settings).model
        (tmp_path / name).write_bytes(quantized)
        expected += [*run(quantized, sample), *run(quantized, sample, plain=True)]
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", _SCRIPT, "static", "dynamic"]
    subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    for actual, wanted in zip(np.load(tmp_path / "results.npz").values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5)
