"""Gives 8 bits to the output layer of a decoder with 4-bit weights. Its error reaches the logits directly."""

from dataclasses import replace

from quantkit.model.graph import Kind
from quantkit.quantizer.job import Job
from quantkit.recipe.rules import settings_by_unit


def with_finer_output_layer(job: Job) -> Job:
    """Where the target has blocks of 8 bits, and neither a rule nor `max_size` chooses. A tied table follows it."""
    recipe, units = job.recipe, job.graph.units
    tables = [unit.weights.shape for unit in units if unit.weights and unit.kind is Kind.EMBEDDING]
    if not (job.generates and tables and recipe.weights == "int4") or recipe.max_size is not None:
        return job
    # It has a row for each token, as the longest table does.
    _, tokens, width = shape = max(tables)
    layers = [unit for unit in units if unit.kind is Kind.MATMUL and unit.weights and unit.weights.shape == shape]
    if tokens <= width or not layers:
        return job
    with_8_bits = settings_by_unit(replace(recipe, weights="int8"), job.graph)
    finer = replace(job, settings={**job.settings, **{unit.name: with_8_bits[unit.name] for unit in layers}})
    return finer if all(map(finer.block_size, layers)) else job
