"""Random graphs of the operators that the rules match, so that rules meet in ways that no one wrote down."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.onnx.spelled import normal, prepared, spell

# Every tensor is [N,3,3,3], so any step can follow any other. X and Z are earlier tensors, C is a constant.
STEPS = [
    "Y = Conv<pads=[1,1,1,1]>(X, K)",
    "Y = Conv<pads=[1,1,1,1]>(X, shared, v)",
    "Y1 = Pad(X, widths) Y = Conv(Y1, K)",
    "Y = ConvTranspose<pads=[1,1,1,1]>(X, K)",
    "Y = BatchNormalization(X, v, v, v, v)",
    "Y = MatMul(X, W)",
    "Y = MatMul(X, Z)",
    "Y1 = Reshape(X, rows) Y2 = Gemm<alpha=0.5, transB=1>(Y1, W, v) Y3 = Shape(Z) Y = Reshape(Y2, Y3)",
    'Y = Einsum<equation="bchw,cd->bdhw">(X, W)',
    *(f"Y = {op}({operands})" for op in ("Add", "Sub", "Mul", "Max", "Min") for operands in ("X, C", "C, X", "X, Z")),
    "Y = Div(X, C)",
    *(f"Y = Transpose<perm={order}>(X)" for order in ([0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2], [0, 2, 1, 3])),
    *(f"Y = {op}(X)" for op in ("Relu", "Tanh", "Erf", "Identity", "Softmax", "HardSigmoid", "Dropout")),
    "Y = LayerNormalization<epsilon=0.1>(X, v)",
    "Y1 = ReduceMean<axes=[2,3]>(X) Y = Add(Y1, Z)",
    "Y1 = ReduceMean<axes=[1,2]>(X) Y = Add(Y1, Z)",
    "Y1 = Flatten(X) Y2 = Shape(X) Y = Reshape(Y1, Y2)",
    "Y1 = Concat<axis=-1>(X, Z) Y = Slice(Y1, two, five, last)",
    "Y1 = Gather<axis=2>(X, two) Y2 = Shape(Z) Y = Expand(Y1, Y2)",
    "Y1 = MatMul(X, Z) Y2 = Add(Y1, C) Y3 = Softmax(Y2) Y = MatMul(Y3, Z)",
]
CONSTANT_SHAPES = [(), (1,), (3,), (3, 1), (3, 1, 1), (1, 3, 1, 1), (1, 1, 1, 3), (3, 3)]
FIXED = {
    "shared": normal(3, 3, 3, 3) / 5,
    "v": [0.5, 1.0, 2.0],
    "widths": [0, 0, 1, 2, 0, 0, 1, 0],
    "rows": [-1, 3],
    "two": [2],
    "five": [5],
    "last": [-1],
}
RECENT = st.sampled_from([1, 1, 1, 2, 3])


@settings(max_examples=150)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(STEPS), RECENT, RECENT, st.sampled_from(CONSTANT_SHAPES)), min_size=2, max_size=9
    ),
    second_output=RECENT,
    contrib_ops=st.booleans(),
)
def test_prepare_keeps_the_function(steps, second_output, contrib_ops):
    tensors, lines, constants = ["x"], [], dict(FIXED)
    for index, (step, first, second, shape) in enumerate(steps):
        constants[f"c{index}"] = np.asarray(0.5 + np.abs(normal(*shape, seed=index))) * np.float32((-1) ** index)
        constants |= {f"k{index}": normal(3, 3, 3, 3, seed=index) / 5, f"w{index}": normal(3, 3, seed=index) / 2}
        for old, new in {"X": tensors[-first:][0], "Z": tensors[-second:][0], "Y": f"t{index}_"}.items():
            step = step.replace(old, new)
        for letter in "CKW":
            step = step.replace(f"{letter})", f"{letter.lower()}{index})").replace(
                f"{letter},", f"{letter.lower()}{index},"
            )
        lines.append(step)
        tensors.append(f"t{index}_")
    outputs = ", ".join(
        f"float[?,?,?,?] {name}" for name in dict.fromkeys([tensors[-1], tensors[1:][-second_output:][0]])
    )
    model = spell(f"(float[N,3,3,3] x) => ({outputs}) {{ {' '.join(lines)} }}", **constants)
    prepared(model, contrib_ops=contrib_ops, tolerance=1e-3)
