"""How long each runtime's kernels take on one thread of an AMD EPYC with VNNI (Zen 4 or 5), in nanoseconds.

`python -m benchmarks.costs TARGET --fit` gives these numbers. Only their ratios decide anything.
"""

from dataclasses import replace

from quantkit.model.graph import Kind
from quantkit.model.target import Pace, TimeTable

ONNXRUNTIME = TimeTable(
    in_float={
        Kind.CONV: Pace(call=880, value=0.039, multiply=0.019, cell=0.28, lanes=(1, 8)),
        Kind.DEPTHWISE: Pace(call=570, multiply=0.035, cell=0.014, lanes=(1, 16)),
        Kind.MATMUL: Pace(call=460, value=0.05, multiply=0.018, weight=0.033, lanes=(1, 16)),
        Kind.RECURRENT: Pace(call=2200, value=2.1, multiply=0.03, weight=0.025),
        Kind.SIGMOID: Pace(value=0.085),
        Kind.OTHER: Pace(call=320, value=0.061),
    },
    in_integer={
        Kind.CONV: Pace(call=1200, value=0.061, multiply=0.0047, weight=0.024, cell=1.1, lanes=(4, 16)),
        Kind.DEPTHWISE: Pace(call=970, value=0.059, multiply=0.035, weight=0.015, cell=0.96, lanes=(1, 16)),
        Kind.MATMUL: Pace(call=950, value=0.18, multiply=0.0043, weight=0.015, lanes=(1, 16)),
        Kind.RECURRENT: Pace(call=2600, value=5.1, multiply=0.0059, weight=0.01),
        Kind.SIGMOID: Pace(call=160, value=0.14),
        Kind.OTHER: Pace(call=420, value=0.098),
    },
    run=Pace(call=5700),
    crossing=Pace(call=1400, value=0.039),
    image_crossing=Pace(call=560, value=0.11),
    float_layout=Pace(call=500, value=0.29),
    dynamic_quantizer=Pace(call=1000, value=0.33),
)

# onnxruntime-web under Node. The fit cannot tell a pass over the values from the convolutions beside it, so each
# `value` of a row without weights is from the runtime's profile. An integer convolution rounds its results one by one,
# in 4 to 9 ns: longest where a Relu clips half of them. Its row has the slow end, so that such layers stay float.
WEB = TimeTable(
    in_float={
        Kind.CONV: Pace(call=3600, value=0.1, multiply=0.12, weight=0.49, cell=0.72),
        Kind.DEPTHWISE: Pace(call=14000, multiply=0.44, weight=46, cell=1),
        Kind.MATMUL: Pace(value=0.97, multiply=0.1, weight=0.11, lanes=(1, 8)),
        Kind.RECURRENT: Pace(value=15, multiply=0.1, weight=0.27),
        Kind.SIGMOID: Pace(call=810, value=1.2),
        Kind.OTHER: Pace(call=4700, value=0.2),
    },
    in_integer={
        Kind.CONV: Pace(call=9600, result=8, multiply=0.042, weight=0.5, cell=3, lanes=(2, 8)),
        Kind.MATMUL: Pace(call=1700, value=1.7, multiply=0.039, weight=0.22, lanes=(2, 8)),
        Kind.RECURRENT: Pace(call=4700, value=20, multiply=0.1, weight=0.21),
        Kind.SIGMOID: Pace(call=1700, value=0.22),
        Kind.OTHER: Pace(call=5200, value=0.3),
    },
    run=Pace(call=61000),
    crossing=Pace(call=7500, value=0.4),
    image_crossing=Pace(call=2600, value=0.4),
    float_layout=Pace(call=3800, value=0.4),
    dynamic_quantizer=Pace(call=5800, value=0.92),
)

# On a Zen 5. An operand with a number for each channel takes a call of the kernel for each pixel, which is its `cell`.
# So does the quantizer of a hybrid matrix product or 1x1 convolution, which measures each row's range.
LITERT = TimeTable(
    in_float={
        Kind.CONV: Pace(call=18, value=0.046, multiply=0.012, weight=0.018, cell=0.19, lanes=(1, 16)),
        Kind.DEPTHWISE: Pace(multiply=0.023, weight=0.14, cell=0.77, lanes=(1, 16)),
        Kind.MATMUL: Pace(value=0.039, multiply=0.011, weight=0.027, lanes=(1, 16)),
        Kind.RECURRENT: Pace(call=210, value=14, multiply=0.055),
        Kind.SIGMOID: Pace(value=0.076),
        Kind.POINTWISE: Pace(call=8.5, value=0.011, cell=1.6),
        Kind.MUL: Pace(value=0.012, cell=0.58),
        Kind.OTHER: Pace(value=0.032),
    },
    in_integer={
        Kind.CONV: Pace(call=14, value=0.11, multiply=0.0024, weight=0.0084, cell=0.13, lanes=(8, 16)),
        Kind.DEPTHWISE: Pace(call=27, value=0.034, multiply=0.02, weight=0.085, cell=0.67, lanes=(1, 16)),
        Kind.MATMUL: Pace(call=17, value=0.051, multiply=0.0024, weight=0.0044, lanes=(1, 16)),
        Kind.RECURRENT: Pace(value=17, multiply=0.024),
        Kind.SIGMOID: Pace(call=7),
        Kind.ADD: Pace(call=2.9, value=0.042),
        Kind.MUL: Pace(value=0.011, cell=3.5),
        Kind.OTHER: Pace(call=150),
    },
    run=Pace(call=650),
    crossing=Pace(call=8.6, value=0.057),
    image_crossing=Pace(value=0.01),
    float_layout=Pace(call=26, value=0.025),
    dynamic_quantizer=Pace(call=10, value=0.061, cell=21),
)

XLA = TimeTable(
    in_float={  # TensorFlow's own kernels: what stays float is not compiled
        Kind.CONV: Pace(call=10000, value=0.16, multiply=0.02, weight=0.073, cell=0.22, lanes=(1, 16)),
        Kind.DEPTHWISE: Pace(call=17000, value=0.24, cell=0.26, lanes=(1, 16)),
        Kind.CONV_TRANSPOSE: Pace(value=0.6, multiply=0.025, weight=1.4, lanes=(1, 16)),
        Kind.MATMUL: Pace(multiply=0.022, weight=0.11, lanes=(1, 16)),
        Kind.OTHER: Pace(call=1900, value=0.071),
    },
    in_integer={
        Kind.CONV: Pace(call=8200, value=0.41, multiply=0.0074, weight=0.094, cell=0.95, lanes=(4, 32)),
        Kind.DEPTHWISE: Pace(call=33000, value=1.5, multiply=0.018, cell=22, lanes=(16, 16)),  # any with groups
        Kind.CONV_TRANSPOSE: Pace(call=33000, value=0.5, multiply=0.0056, weight=0.45, cell=4.2, lanes=(32, 32)),
        Kind.MATMUL: Pace(call=4800, value=0.52, multiply=0.0061, weight=0.18, lanes=(1, 16)),
        Kind.OTHER: Pace(value=0.24),
    },
    run=Pace(call=140000),
    # Both are 10,000 above the fit, which lets small models gain that lose by the launch of a compiled function.
    crossing=Pace(call=10000),
    image_crossing=Pace(call=35000),
    float_layout=Pace(call=19000, value=0.52),
    dynamic_quantizer=Pace(call=5700),
)

ONEDNN = TimeTable(
    in_float={
        Kind.CONV: Pace(call=2200, value=0.081, multiply=0.019, cell=0.19, lanes=(1, 16)),
        Kind.DEPTHWISE: Pace(value=0.31, multiply=0.017, weight=6.1, lanes=(1, 16)),
        Kind.MATMUL: Pace(call=8400, value=0.15, multiply=0.02, weight=0.075, lanes=(1, 16)),
        Kind.OTHER: Pace(call=200, value=0.15),
    },
    in_integer={
        Kind.CONV: Pace(call=5300, value=0.29, multiply=0.0052, weight=0.26, cell=0.52, lanes=(4, 16)),
        Kind.DEPTHWISE: Pace(call=7100, value=0.019, multiply=0.038, weight=9.8, cell=0.77, lanes=(1, 16)),
        Kind.MATMUL: Pace(call=29000, value=0.19, multiply=0.0051, lanes=(1, 16)),
        Kind.OTHER: Pace(value=0.071),
    },
    run=Pace(call=260000),
    crossing=Pace(call=7800, value=0.96),
    image_crossing=Pace(call=32000, value=0.69),
    float_layout=Pace(),
    dynamic_quantizer=Pace(),
)

# Not fitted: these are ONNX Runtime's times, with wider lanes for a float convolution and fewer rows.
# Against OpenVINO's clock, their prediction is off by 26%.
OPENVINO = replace(
    ONNXRUNTIME,
    in_float={
        **{kind: ONNXRUNTIME.in_float[kind] for kind in (Kind.DEPTHWISE, Kind.MATMUL, Kind.RECURRENT, Kind.OTHER)},
        Kind.CONV: replace(ONNXRUNTIME.in_float[Kind.CONV], lanes=(1, 16)),
    },
    in_integer={kind: ONNXRUNTIME.in_integer[kind] for kind in (Kind.CONV, Kind.DEPTHWISE, Kind.MATMUL, Kind.OTHER)},
    dynamic_quantizer=Pace(),
)
