import numpy as np
import pytest
import tensorflow as tf

from quantkit.backends.formats import identify, open_backend
from quantkit.data.spool import open_spool
from quantkit.errors import DataError
from quantkit.targets.catalog import TARGETS

SPECS = [tf.TensorSpec((1, 2), name=name) for name in ("width", "age")]


def saved(folder, function, specs):
    module = tf.Module()
    module.serve = tf.function(function, input_signature=specs)
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return folder


def first_input(model, target):
    """The input that gets the first value of a tuple."""
    backend = open_backend(identify(model), TARGETS[target])
    with open_spool([(np.ones(2), np.zeros(2))], backend.signatures, progress=False) as spool:
        return next(name for name, values in spool[0].feeds.items() if values.any())


@pytest.mark.parametrize("target", ["xla", "litert"])
def test_a_tuple_follows_the_exported_function(tmp_path, target):
    assert first_input(saved(tmp_path, lambda width, age: width - age, SPECS), target) == "width"


def test_a_function_of_a_dict_states_no_order(tmp_path):
    model = saved(tmp_path, lambda named: named["width"] - named["age"], [{spec.name: spec for spec in SPECS}])
    with pytest.raises(DataError, match="states no order"):
        first_input(model, "xla")


def test_nor_does_a_file_from_tensorflows_converter(tmp_path):
    model = saved(tmp_path, lambda width, age: width - age, SPECS)
    with pytest.raises(DataError, match="states no order"):
        first_input(tf.lite.TFLiteConverter.from_saved_model(str(model)).convert(), "litert")
