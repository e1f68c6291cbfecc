"""Each rule of the StableHLO writer against TensorFlow's own operator, with an open batch."""

import inspect

import numpy as np

from quantkit.backends.tensorflow.emit.stablehlo.lowering import RULES
from quantkit.backends.tensorflow.emit.stablehlo.windows import WINDOW_RULES
from tests.tensorflow.harness import normal, quantized, tf, traced

raw, resize = tf.raw_ops, tf.compat.v1.image.resize
UNARY = "Abs Ceil Cos Elu Erf Erfc Exp Floor LogSoftmax Neg Relu Relu6 Rint Selu "
UNARY += " Sigmoid Sign Sin Softmax Softplus Square Tanh"
BINARY = "AddV2 Equal Greater GreaterEqual Less LessEqual Maximum Minimum Mul NotEqual RealDiv SquaredDifference Sub"


def applied(op, *operands):
    names = inspect.signature(getattr(raw, op)).parameters
    return getattr(raw, op)(**dict(zip(names, operands, strict=False)))


def every_operator(x):
    n, positive, volume = tf.shape(x)[0], x * x + 0.5, x[:, None]
    results = [applied(op, x) for op in UNARY.split()]
    results += [applied(op, positive) for op in ("Log", "Log1p", "Reciprocal", "Rsqrt", "Sqrt")]
    results += [applied(op, x, x[:, :1, :, 1:2]) for op in BINARY.split()]
    results += [
        reduce(x, axes, keepdims=keep)
        for reduce, axes, keep in [
            (tf.reduce_mean, [1, -2], False),
            (tf.reduce_sum, -1, True),
            (tf.reduce_max, 1, False),
            (tf.reduce_min, 0, False),
        ]
    ]
    results += [
        resize(x, size, method, align_corners=corners)
        for size, method, corners in [
            ((9, 5), "bilinear", True),
            ((12, 3), "bilinear", False),
            ((9, 5), "nearest", True),
            ((8, 8), "nearest", False),
        ]
    ]
    results += [tf.image.resize(x, (9, 3), method) for method in ("bilinear", "nearest")]
    results += [*tf.split(x, 2, 1), *tf.split(x, [1, -1, 2], 3), *tf.unstack(x, axis=2)[1:3]]
    return [
        *results,
        positive**x,
        tf.where((x > 0) & ~(x > 1) | (x < -1), x, 2.0),
        tf.nn.leaky_relu(x, 0.3),
        raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=1.0),
        tf.quantization.fake_quant_with_min_max_args(x, -1, 2.1, 6),
        tf.quantization.fake_quant_with_min_max_vars(x, -1.0, 2.1, narrow_range=True),
        tf.add_n([x, positive, x]),
        tf.nn.bias_add(x, normal(4)),
        tf.cast(x * 3, tf.int32),
        raw.OnesLike(x=x) + raw.ZerosLike(x=x) + tf.fill([n, 1, 1, 4], 2.0),
        tf.broadcast_to(x[:, :1], [n, 3, 4, 4]),
        tf.tile(x, [1, 2, 1, 3]),
        tf.tile(normal(1, 2), [n, 1]),
        tf.ensure_shape(tf.reshape(x, [n * 6, -1]), [None, 16]),
        tf.squeeze(tf.expand_dims(tf.transpose(x, [2, 0, 3, 1]), 1), 1),
        x[..., None, ::-2],
        x[:, -1, 3:0:-1],
        tf.slice(x, [0, 1, 0, 2], [-1, 2, -1, 1]),
        tf.concat([x, positive], -2),
        tf.stack([x, positive], -1),
        tf.pad(x, [[0, 0], [1, 2], [0, 0], [3, 0]]),
        tf.pad(x, [[0, 0], [1, 2], [0, 0], [0, 0]], constant_values=2),
        tf.gather(x, [[3, 0]], axis=2),
        tf.gather(normal(2, 3), tf.cast(x > 0, tf.int32)),
        tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x, 2),
        tf.shape(x),
        tf.nn.max_pool2d(x, 3, 2, "SAME"),
        tf.nn.avg_pool2d(x, [3, 2], [2, 1], "SAME"),
        tf.nn.avg_pool3d(volume, [1, 2, 3], 1, "VALID"),
        tf.nn.max_pool3d(volume, [1, 2, 3], 1, "SAME"),
        tf.nn.conv2d(x, normal(3, 2, 2, 6), 2, "SAME"),
        tf.nn.conv3d(volume, normal(1, 2, 2, 4, 3), [1] * 5, "VALID"),
        tf.nn.depthwise_conv2d(x, normal(3, 3, 4, 2), [1] * 4, "SAME"),
        tf.nn.conv2d_transpose(x, normal(3, 3, 2, 4), [n, 12, 8, 2], 2, "SAME"),
        tf.nn.conv3d_transpose(volume, normal(1, 2, 2, 2, 4), [n, 1, 12, 8, 2], [1, 2, 2], "VALID"),
        x[:, 0, 0] @ normal(4, 3),
        tf.matmul(x, positive[:, :1], adjoint_b=True),
        tf.einsum("bthd,bshd->bhst", x, positive),
    ]


def test_every_rule_agrees_with_tensorflow():
    model = traced(every_operator, (None, 6, 4, 4))
    result = quantized(model, [normal(3, 6, 4, 4) * 2], "stablehlo", mode="float")
    (outputs,) = result.run()
    for index, expected in enumerate(model(normal(3, 6, 4, 4) * 2)):
        np.testing.assert_allclose(
            outputs[f"output_{index}"], expected, rtol=1e-4, atol=1e-5, err_msg=str(index), strict=True
        )
    untested = {*RULES, *WINDOW_RULES} - {op.type for op in model.get_concrete_function().graph.get_operations()}
    assert untested == {"XlaConvV2", "XlaDotV2", "XlaPad"}  # the integer kernels, which the reference checks


def test_names_stay_text():
    name = 'a"b\\ {é}'
    result = quantized(traced(lambda x: {name: x @ normal(4, 2)}, (None, 4)), [normal(3, 4)], "stablehlo")
    assert list(result.run()[0]) == [name]
