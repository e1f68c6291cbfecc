"""Brings a convolution with too few outputs onto the fast kernel, by taking several of its steps at once.

The outputs of neighbouring steps are the channels of one wider kernel. In channels-last memory they already lie where
they belong. That is two to eight times as fast as the general kernel.
"""

import math

from quantkit.model.graph import Kind, Unit
from quantkit.model.phases import phase_window
from quantkit.quantizer.job import Job

_LEAST_POSITIONS = 2048  # for fewer, the reshapes take as long as is saved
_MOST_OUTPUTS = 64  # that the kernel computes side by side
_MOST_OVERHANG = 0.25  # of the window, by steps that the fast kernel would not need but runs faster with


def steps_at_once(job: Job, unit: Unit, input_channels: int | None = None) -> int:
    """Of a static unit, along its last axis. It reads so many `input_channels`, if those were padded."""
    kernel, window = job.target.kernels.get(Kind.CONV), unit.window
    if not (kernel and window and unit.weights) or unit.kind is Kind.DEPTHWISE or unit.weights.shape[0] > 1:
        return 1
    outputs = unit.output_channels
    if unit.kind is Kind.CONV_TRANSPOSE:
        outputs, window = outputs * math.prod(window.strides), phase_window(window)
    has_odd_input = (input_channels or unit.input_channels) % kernel.input_multiple
    if outputs >= kernel.least_outputs or has_odd_input or not window.pads or window.dilations[-1] > 1:
        return 1
    sizes = (job.graph.tensors[unit.outputs[0]].shape or (None,) * 3)[2:]
    if math.prod(_LEAST_POSITIONS if size is None else size for size in sizes) < _LEAST_POSITIONS:
        return 1
    multiple = kernel.output_multiple // math.gcd(outputs, kernel.output_multiple)
    steps = multiple * math.ceil(kernel.least_outputs / (outputs * multiple))
    spare_steps = _MOST_OVERHANG * window.size[-1] / window.strides[-1]
    while 2 * steps * outputs <= _MOST_OUTPUTS and 2 * steps - 1 <= spare_steps:
        steps *= 2
    is_too_wide = steps * outputs > _MOST_OUTPUTS or steps > (sizes[-1] or steps)
    return 1 if is_too_wide else steps
