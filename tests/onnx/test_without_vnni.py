"""The default's answers are the same on an x86 CPU without VNNI, for each family of kernels that it emits."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.onnx.outcome import quantized, uniform
from tests.onnx.spelled import spell

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 kernels add pairs in 16 bits"),
    pytest.mark.skipif(not shutil.which("valgrind") and not os.environ.get("CI"), reason="needs valgrind"),
]

# Under valgrind a program sees AVX2 only.
_SCRIPT = """
import pathlib
import numpy as np
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for path in pathlib.Path().glob("*.onnx"):
    feeds = {"x": np.load(path.with_suffix(".in.npy"))}
    np.save(path.with_suffix(".out.npy"), onnxruntime.InferenceSession(path, options).run(None, feeds)[0])
"""


def large(*shape):
    """All near the largest code and of one sign, so that every unbounded pair saturates."""
    return uniform(*shape, low=0.9) / np.float32(np.prod(shape) / max(shape[0], 1))


def network(step, shape, **constants):
    return spell(
        f"(float[{','.join(map(str, shape))}] x) => (float[{result_of(step, shape)}] y) {{ {step} }}", **constants
    )


def result_of(step, shape):
    return ",".join("?" * (4 if "LSTM" in step else len(shape)))


MAP, ROWS, OPERATORS = (1, 16, 8, 8), (1, 8, 64), {"form": "operators"}
CONV, PRODUCT = "y = Conv<pads=[1,1,1,1]>(x, W)", "y = MatMul(x, W)"
# The step, its input's shape, its constants, the settings and the kernel that it must run on.
FAMILIES = {
    "conv": (CONV, MAP, {"W": large(16, 16, 3, 3)}, {}, "QLinearConv"),
    "pointwise": ("y = Conv(x, W)", MAP, {"W": large(16, 16, 1, 1)}, {}, "QLinearConv"),
    "few outputs": (CONV, MAP, {"W": large(3, 16, 3, 3)}, {}, "QLinearConv"),
    "odd channels": (CONV, (1, 5, 8, 7), {"W": large(6, 5, 3, 3)}, {}, "QLinearConv"),
    "padded stem": (CONV, (1, 3, 7, 7), {"W": large(16, 3, 3, 3)}, {}, "QLinearConv"),
    "folded stem": (CONV, (1, 3, 8, 8), {"W": large(16, 3, 3, 3)}, {}, "QLinearConv"),
    "groups": ("y = Conv<group=2>(x, W)", MAP, {"W": large(16, 8, 3, 3)}, {}, "QLinearConv"),
    "depthwise": ("y = Conv<group=16>(x, W)", MAP, {"W": large(16, 1, 3, 3)}, {}, "QLinearConv"),
    "multiplier": ("y = Conv<group=16>(x, W)", MAP, {"W": large(32, 1, 3, 3)}, {}, "QLinearConv"),
    "conv to float": (CONV, MAP, {"W": large(16, 16, 3, 3)}, OPERATORS, "ConvInteger"),
    "gemm": ("y = Gemm(x, W, B)", (8, 64), {"W": large(64, 32), "B": large(32)}, {}, "QGemm"),
    "static product": (PRODUCT, ROWS, {"W": large(64, 32)}, {}, "MatMulIntegerToFloat"),
    "chained product": ("h = MatMul(x, W) y = MatMul(h, W)", ROWS, {"W": large(64, 64)}, {}, "QLinearMatMul"),
    "dynamic product": (PRODUCT, ROWS, {"W": large(64, 32)}, {"mode": "dynamic"}, "DynamicQuantizeMatMul"),
    "one row": (PRODUCT, (1, 1, 64), {"W": large(64, 32)}, {"mode": "dynamic"}, "DynamicQuantizeMatMul"),
    "weight only": (PRODUCT, ROWS, {"W": large(64, 32)}, {"mode": "weight_only"}, "MatMulNBits"),
    "four bits": (PRODUCT, ROWS, {"W": large(64, 32)}, {"mode": "weight_only", "weights": "int4"}, "MatMulNBits"),
    **{
        f"blocks of {size} with {rows} rows": (
            PRODUCT,
            (1, rows, 128),
            {"W": large(128, 30)},
            {"mode": "dynamic", "block_size": size},
            "MatMulNBits",
        )
        for size, rows in ((16, 3), (32, 3), (64, 1), (64, 3), (128, 3))
    },
    "two activations": (
        "h = MatMul(x, W) t = Transpose<perm=[0,2,1]>(h) s = MatMul(h, t) y = MatMul(s, V)",
        ROWS,
        {"W": large(64, 32), "V": large(8, 16)},
        {"mode": "static"},
        "QLinearMatMul",
    ),
    "lstm": (
        "y = LSTM<hidden_size=16>(x, W, R)",
        (4, 1, 64),
        {"W": large(1, 64, 64) * 64, "R": large(1, 64, 16) * 16},
        {},
        "DynamicQuantizeLSTM",
    ),
}
# Written by hand: on a CPU without VNNI, quantkit would see such a kernel go wrong and replace it.
UNBOUNDED = spell("(uint8[8,64] x) => (int32[8,32] y) { y = MatMulInteger(x, W) }", W=np.full((64, 32), 127, np.int8))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """By family: the kernels, the float answer, and the quantized one here and without VNNI. Valgrind starts once."""
    folder, found = tmp_path_factory.mktemp("avx2"), {}
    for name, (step, shape, constants, settings, _) in FAMILIES.items():
        data = [{"x": uniform(*shape, low=0.8, seed=seed)} for seed in range(4)]
        outcome = quantized(network(step, shape, **constants), data, close=None, placement="table", **settings)
        (folder / f"{name}.onnx").write_bytes(outcome.model.SerializeToString())
        np.save(folder / f"{name}.in.npy", data[0]["x"])
        found[name] = outcome.kernels, outcome.reference.run(None, data[0])[0], outcome.answers(data[0])[0][0]
    (folder / "unbounded.onnx").write_bytes(UNBOUNDED.SerializeToString())
    np.save(folder / "unbounded.in.npy", np.full((8, 64), 255, np.uint8))
    found["unbounded"] = ()
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", _SCRIPT]
    subprocess.run(command, cwd=folder, check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    return {name: (*parts, np.load(folder / f"{name}.out.npy")) for name, parts in found.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_answers_are_the_same(answers, family):
    kernels, exact, here, there = answers[family]
    assert kernels[FAMILIES[family][-1]]
    np.testing.assert_allclose(there, here, rtol=1e-4)
    np.testing.assert_allclose(there, exact, atol=0.05 * exact.max())


def test_unbounded_weights_do_saturate_there(answers):
    [there] = answers["unbounded"]
    assert (there < 0.75 * 64 * 255 * 127).all()
