"""Keras 2 stores a plain `tf.` call as a layer that names it. Only calls that compute on tensors may be loaded."""

from collections.abc import Mapping
from typing import Any

from quantkit.backends.tensorflow.library import require

# A function has many public names, so it is known by the module that defines it. None of these touches a file, prints
# or takes a Python function.
_COMPUTING_MODULES = frozenset(
    f"tensorflow.python.{module}"
    for module in """framework.tensor_conversion ops.array_ops ops.array_ops_stack ops.bincount_ops ops.check_ops
    ops.clip_ops ops.confusion_matrix ops.ctc_ops ops.embedding_ops ops.gen_array_ops ops.gen_audio_ops
    ops.gen_bitwise_ops ops.gen_data_flow_ops ops.gen_image_ops ops.gen_linalg_ops ops.gen_math_ops ops.gen_nn_ops
    ops.gen_spectral_ops ops.gen_string_ops ops.histogram_ops ops.image_ops_impl ops.linalg.linalg_impl ops.linalg_ops
    ops.manip_ops ops.math_ops ops.nn_impl ops.nn_ops ops.numerics ops.parsing_ops ops.ragged.ragged_array_ops
    ops.ragged.ragged_concat_ops ops.ragged.ragged_getitem ops.ragged.ragged_math_ops ops.ragged.ragged_string_ops
    ops.ragged.segment_id_ops ops.random_crop_ops ops.random_ops ops.sets_impl ops.signal.dct_ops ops.signal.fft_ops
    ops.signal.mel_ops ops.signal.mfcc_ops ops.signal.reconstruction_ops ops.signal.shape_ops ops.signal.spectral_ops
    ops.signal.window_ops ops.sort_ops ops.sparse_ops ops.special_math_ops ops.stateless_random_ops ops.string_ops
    ops.tensor_getitem_override""".split()  # noqa: SIM905
)
# What Keras records of ragged and sparse tensors.
_MEMBERS = frozenset(
    """bounding_shape dense_shape flat_values indices merge_dims nested_row_lengths nested_row_splits
    nested_value_rowids nrows row_lengths row_limits row_splits row_starts to_sparse to_tensor value_rowids values
    with_flat_values with_row_splits_dtype with_values""".split()  # noqa: SIM905
)
_MAPS_A_FILE = "ImmutableConst"  # though TensorFlow does not count it as stateful


def outside_call(layer: str, config: Mapping[str, Any]) -> str | None:
    """What a layer of this class calls, if that may reach outside the computation."""
    if layer in ("TFOpLambda", "SlicingOpLambda"):
        name = str(config.get("function"))
        return None if _function_computes(name) else f"tf.{name}"
    if layer == "TensorFlowOpLayer":  # the form before TensorFlow 2.4
        node = config.get("node_def")
        op = str(node.get("op") if isinstance(node, dict) else None)
        return None if _operator_computes(op) else f"the operator {op}"
    if layer == "ClassMethod":
        name = f"{config.get('cls_symbol')}.{config.get('method_name')}"
        return None if name.startswith("RaggedTensor.from_") else f"tf.{name}"
    if layer in ("InstanceMethod", "InstanceProperty"):
        name = str(config.get("attr_name"))
        return None if name in _MEMBERS else f"a tensor's {name}"
    return None


def _function_computes(name: str) -> bool:
    require()
    function = require("tensorflow.python.util.tf_export").get_symbol_from_name(name)
    return not name.startswith("raw_ops.") and getattr(function, "__module__", None) in _COMPUTING_MODULES


def _operator_computes(op: str) -> bool:
    definition = require("tensorflow.python.framework.op_def_registry").get(op)
    if definition is None or op == _MAPS_A_FILE:
        return False
    if op.startswith("Random") or op == "TruncatedNormal":  # their state is a generator's
        return not op.endswith(("Dataset", "DatasetV2", "Queue", "QueueV2"))
    function = getattr(require().raw_ops, op, None)
    return not definition.is_stateful and getattr(function, "__module__", None) in _COMPUTING_MODULES
