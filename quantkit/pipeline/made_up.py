"""Makes up an episode of a decoder's loop, so that its steps are checked and timed without data too."""

from dataclasses import replace

import numpy as np

from quantkit.errors import RuntimeRefusal
from quantkit.model.backend import Artifact
from quantkit.model.signature import Sample
from quantkit.report.measure.timing import Shapes, made_up_samples
from quantkit.workloads.generation import Generation

_TOKENS = 16  # that any vocabulary has. One token again and again would hide a fault in the attention.


def made_up_episodes(generation: Generation | None, source: Artifact, shapes: Shapes) -> list[Sample]:
    """One, or none if the model has no loop, or refuses all that is made up."""
    if generation is None:
        return []
    with source.open() as runner:
        for call in made_up_samples(generation.data_signature, shapes):
            feeds = {
                name: np.random.default_rng(0).integers(_TOKENS, size=x.shape, dtype=x.dtype)
                if "input_ids" in name
                else x
                for name, x in call.feeds.items()
            }
            episode = replace(call, feeds=generation.opening(feeds))
            try:
                runner.run(episode)
                return [replace(episode, workload=generation.rehearsed([episode], runner.run))]
            except RuntimeRefusal:
                continue
    return []
