"""Lets a model with integer inputs and outputs be called with floats, so that it can be compared with its source."""

from collections.abc import Mapping

from quantkit.model.arithmetic import Array, QParams

PortQParams = Mapping[str, QParams]  # by port name; float ports are left out


def quantize_inputs(feeds: Mapping[str, Array], ports: PortQParams) -> dict[str, Array]:
    """Values that are integers already stay as they are."""
    coded = dict(feeds)
    for name, values in feeds.items():
        if name in ports and values.dtype.kind == "f":
            coded[name] = ports[name].quantize(values)
    return coded


def dequantize_outputs(outputs: Mapping[str, Array], ports: PortQParams) -> dict[str, Array]:
    return {name: ports[name].dequantize(values) if name in ports else values for name, values in outputs.items()}
