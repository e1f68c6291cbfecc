"""How a convolution slides, read from its options."""

from quantkit.backends.tflite.program import Node
from quantkit.backends.tflite.schema import schema
from quantkit.model.graph import Window, same_pads


def window_of(node: Node) -> Window:
    dims = node.operands[1].dims
    shape = node.operands[0].shape or ()
    table = node.options
    axes, taps = ("DHW", dims[:3]) if node.op == "CONV_3D" else ("HW", dims[1:3])
    strides = tuple(getattr(table, f"stride{axis}") for axis in axes)
    dilations = tuple(getattr(table, f"dilation{axis}Factor", 1) for axis in axes)
    pads: tuple[tuple[int, int], ...] | None = ((0, 0),) * len(axes)
    if table.padding == schema.Padding.SAME:
        sizes = [size for size in shape[1:-1] if size]
        pads = tuple(map(same_pads, sizes, taps, strides, dilations)) if len(sizes) == len(axes) else None
    return Window(size=taps, strides=strides, dilations=dilations, pads=node.pads or pads)
