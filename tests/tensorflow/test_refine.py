"""TensorFlow's graphs are refined through taps on the whole model."""

import numpy as np

import quantkit
from tests.tensorflow.harness import normal, tf, traced


def test_a_layer_makes_up_for_those_before_it():
    coarse = normal(4, 32) * np.float32([[100], [1], [1], [1]])
    model = traced(lambda x: tf.nn.relu(x @ coarse + 4) @ normal(32, 16), (64, 4))
    data = [normal(64, 4, seed=seed) * np.float32([0, 1, 1, 1]) for seed in range(8)]
    recipe = quantkit.Recipe(mode="static", placement="table", smooth=False, equalize=False, refine=True)
    before, after = quantkit.quantize(model, data, recipe=recipe, target="xla", progress=False).report.trials
    assert after.kept and after.sqnr_db > before.sqnr_db + 3
