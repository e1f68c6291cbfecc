"""Tells from their ports whether a model's graphs write token by token."""

from collections.abc import Sequence
from dataclasses import replace

from quantkit.errors import ModelError
from quantkit.model.signature import Signature
from quantkit.workloads.causal import CausalGeneration
from quantkit.workloads.decoder import STATES, Decoder, DecoderGraph
from quantkit.workloads.encoder_decoder import EncoderDecoder
from quantkit.workloads.generation import Generation, GenerationConfig

_ENCODED = ("last_hidden_state", STATES, "hidden_states")


def find_generation(signatures: Sequence[Signature], config: GenerationConfig) -> Generation | None:
    graphs = [graph for signature in signatures if (graph := DecoderGraph.of(signature, config.head_size))]
    others = [each for each in signatures if all(graph.signature is not each for graph in graphs)]
    found: Generation | None = None
    if any(graph.reads_an_encoder for graph in graphs):
        found = _with_encoder(_decoders(graphs), others, config)
    elif any(graph.past for graph in graphs) and _decoders(graphs):
        found = CausalGeneration(decoders=_decoders(graphs))
    idle = [each.name for each in signatures if found and each.name not in found.signatures]
    if idle:
        raise ModelError(
            f"The decoder's loop does not call the graph {idle[0]!r}, so it could be neither calibrated nor judged. "
            "Move it out of the folder, or quantize each .onnx file by itself."
        )
    return found


def _decoders(graphs: Sequence[DecoderGraph]) -> list[Decoder]:
    """Those that do all in one graph come first, since the loaders prefer them."""
    openers = [graph for graph in graphs if not graph.past and graph.can_begin]
    decoders, pairs = [], []
    for graph in (graph for graph in graphs if graph.past):
        opener = next((each for each in openers if each.present.keys() >= graph.past.keys()), None)
        if opener and not graph.is_merged:
            openers.remove(opener)
            pairs.append(Decoder(first=opener, later=graph))
        elif graph.can_begin:
            decoders.append(Decoder(first=graph, later=graph))
    return [*decoders, *pairs, *(Decoder(first=graph, later=graph) for graph in openers)]


def _with_encoder(
    decoders: Sequence[Decoder], others: Sequence[Signature], config: GenerationConfig
) -> EncoderDecoder | None:
    encoders = [(each, port.name) for each in others for port in each.outputs if port.name in _ENCODED]
    if not (decoders and encoders):
        return None
    if not config.prompt:
        raise ModelError(
            "The decoder's first token is not known. Put the model's generation_config.json or config.json, "
            "which names decoder_start_token_id, beside the graphs."
        )
    encoder, states = encoders[0]
    # Each row of a batch ends its text at another step, so an episode is one row.
    rows = tuple(replace(port, shape=(1, *port.shape[1:])) if port.shape else port for port in encoder.inputs)
    return EncoderDecoder(decoders=decoders, encoder=replace(encoder, inputs=rows), states=states, config=config)
