"""Float-to-float rewrites that keep the function and bring the graph into the forms of the operator table."""

from dataclasses import replace

from quantkit.backends.tensorflow.prepare import affine, constants, layout, plumbing, precision, products, state
from quantkit.backends.tensorflow.prepare.rewriter import rewrite
from quantkit.backends.tensorflow.program import Program
from quantkit.model.rewrites import Rewrites


def prepare(program: Program, rewrites: Rewrites) -> Program:
    program = state.freeze_unwritten(replace(program, flow=program.flow.copy()))
    flow = program.flow
    plumbing.drop_plumbing(flow)
    precision.compute_in_float32(flow)
    rewrites.apply(constants.fold_constants, flow)
    if rewrites.apply(plumbing.take_known_branches, flow):
        plumbing.drop_plumbing(flow)
        rewrites.apply(constants.fold_constants, flow)
    rewrite(flow, rewrites.among([*affine.RULES_OF_SPELLING, *products.RULES, *layout.TO_CHANNELS_LAST]))
    rewrite(flow, rewrites.among(layout.RULES))
    rewrite(flow, rewrites.among(affine.RULES))
    rewrite(flow, rewrites.among(affine.LAST_RULES))
    state.mark_captured_weights(flow)
    return program
