"""A transposed convolution whose windows do not overlap is a 1x1 convolution and a DEPTH_TO_SPACE.

XNNPACK runs those in half the time or less, and in a twentieth where there is one output channel.
"""

import numpy as np

from quantkit.backends.tflite.prepare.editing import Editor, Rule
from quantkit.backends.tflite.program import Node, Value, options

_MEDIAPIPE = "Convolution2DTransposeBias"  # its options are three int32: the padding and both strides


def transposed_to_pointwise(node: Node, editor: Editor) -> list[Node] | None:
    source, weights, table = node.operands[2], node.operands[1], node.options
    if not table or (node.operands[0].data is not None and None in (source.shape or (None,))):
        return None  # with a constant output shape, another size of the input has no meaning
    strides = table.strideH, table.strideW
    return _pointwise(source, weights, node.input(3), strides, table.fusedActivationFunction, node.outputs[0], editor)


def mediapipe_to_pointwise(node: Node, editor: Editor) -> list[Node] | None:
    stored = node.native.customOptions if node.custom == _MEDIAPIPE and len(node.operands) == 3 else None
    if stored is None or len(stored) != 12:
        return None
    source, weights, bias = node.operands
    strides = tuple(np.frombuffer(bytes(stored), "<i4")[1:].tolist())
    return _pointwise(source, weights, bias, strides, 0, node.outputs[0], editor)


def _pointwise(
    source: Value,
    weights: Value,
    bias: Value | None,
    strides: tuple[int, ...],
    activation: int,
    result: Value,
    editor: Editor,
) -> list[Node] | None:
    if weights.floats is None or weights.qat_scales or result.qat_qparams or (bias and bias.floats is None):
        return None
    outputs, size, _, inputs = weights.dims
    if size < 2 or {*weights.dims[1:3], *strides} != {size} or not _grows_by(size, source, result):
        return None
    # DEPTH_TO_SPACE reads the channels as [row, column, output].
    rows = np.ascontiguousarray(weights.floats.transpose(1, 2, 0, 3)).reshape(-1, 1, 1, inputs)
    offsets = bias.floats.ravel() if bias and bias.floats is not None else np.zeros(outputs, np.float32)
    cells = source.with_qparams(editor.unique(f"{result.name}/cells"), None)
    cells.dims, cells.shape = (*source.dims[:3], len(rows)), (*(source.shape or source.dims)[:3], len(rows))
    cells.open_axes = source.open_axes - {3}
    operands = source, editor.constant(weights, rows), editor.constant(result, np.tile(offsets, size * size))
    table = options("Conv2D", strideH=1, strideW=1, fusedActivationFunction=activation)
    spread = options("DepthToSpace", blockSize=size)
    return [
        Node(op="CONV_2D", inputs=[*operands], outputs=[cells], options=table, name=result.name),
        Node(op="DEPTH_TO_SPACE", inputs=[cells], outputs=[result], options=spread),
    ]


def _grows_by(factor: int, source: Value, result: Value) -> bool:
    before, after = (source.shape or ())[1:3], (result.shape or ())[1:3]
    return len(before) == 2 and after == tuple(factor * size if size else -1 for size in before)


RULES: dict[str, list[Rule]] = {"TRANSPOSE_CONV": [transposed_to_pointwise], "CUSTOM": [mediapipe_to_pointwise]}
