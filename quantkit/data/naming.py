"""Finds the model's inputs in a sample, and leaves labels out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantkit.data.item import Item, Warn, required, show_ports
from quantkit.errors import DataError, did_you_mean
from quantkit.model.signature import Port

LABEL_KEYS = frozenset({"y", "label", "labels", "target", "targets", "class", "id", "idx", "index", "sample_weight"})
MAX_EXTRAS = 2  # Keras's (inputs, labels, weights)


def values_by_port(item: Item, ports: Sequence[Port], warn: Warn) -> dict[str, Any]:
    value = item.value
    if isinstance(value, tuple | list) and 0 < len(value) <= 1 + MAX_EXTRAS and _holds_all_inputs(value[0], ports):
        value = value[0]
    if isinstance(value, Mapping):
        return _by_name(value, ports, item.origin, warn)
    needed = required(ports)
    if isinstance(value, tuple | list) and not (len(needed) == 1 and _is_one_input(value, needed[0])):
        return _by_position(value, ports, item.origin, warn)
    return _by_position([value], ports, item.origin, warn)


def _holds_all_inputs(first: object, ports: Sequence[Port]) -> bool:
    """Whether a sample is (inputs, labels), with the inputs in a container of their own."""
    if isinstance(first, tuple | list) and not any(port.sequence for port in ports):
        return len(first) == len(required(ports)) and all(hasattr(part, "shape") for part in first)
    return isinstance(first, Mapping)


def _is_one_input(value: Sequence[object], port: Port) -> bool:
    """Whether a list is the values of one input, and not a list of inputs."""
    if port.sequence:
        return not (value and isinstance(value[0], tuple | list))
    if all(np.isscalar(part) for part in value):
        is_labelled_text = len({isinstance(part, str | bytes) for part in value}) > 1
        return not is_labelled_text and port.shape != ()
    return all(isinstance(part, tuple | list) for part in value)


def _by_position(values: Sequence[Any], ports: Sequence[Port], origin: str, warn: Warn) -> dict[str, Any]:
    needed = required(ports)
    if len(values) == len(ports) and len(values) > len(needed) + MAX_EXTRAS:
        needed = list(ports)
    if not len(needed) <= len(values) <= len(needed) + MAX_EXTRAS:
        noun = "value" if len(values) == 1 else "values"
        raise DataError(
            f"{origin} holds {len(values)} {noun}, and the model takes {len(needed)}: "
            f"{show_ports(needed)}. Give a dict by input name, or a tuple in this order."
        )
    extras = values[len(needed) :]
    if extras and len(needed) < len(ports):
        warn("Values after the required inputs were left out as labels. To feed an optional input, use a dict.")
    elif any(getattr(extra, "shape", None) == getattr(values[0], "shape", ()) for extra in extras):
        warn("Each sample holds more arrays than the model has inputs. The last were left out as labels.")
    return {port.name: value for port, value in zip(needed, values, strict=False)}


def _by_name(values: Mapping[Any, Any], ports: Sequence[Port], origin: str, warn: Warn) -> dict[str, Any]:
    names: dict[str, str] = {}
    for port in ports:
        names |= dict.fromkeys(port.aliases, port.name)
    names |= {port.name: port.name for port in ports}  # an input's own name wins over another's alias
    found = {names[key]: value for key, value in values.items() if key in names}
    unknown = [key for key in values if key not in names]
    if len(found) + len(unknown) < len(values):
        raise DataError(f"{origin} gives one input twice, under two of its names: {list(values)}. Keep one.")
    strangers = [key for key in unknown if str(key).casefold() not in LABEL_KEYS]
    needed = required(ports)
    missing = [port for port in needed if port.name not in found]
    if missing and len(needed) == 1 and len(strangers or unknown) == 1:
        return found | {missing[0].name: values[(strangers or unknown)[0]]}
    if missing:
        near = did_you_mean(str(strangers[0]), [port.name for port in missing]) if strangers else ""
        raise DataError(
            f"{origin} lacks the input {missing[0].name!r}. It has the keys {list(values)}, "
            f"and the model takes {show_ports(needed)}.{near}"
        )
    if strangers:
        warn(f"The model has no input named {', '.join(map(repr, strangers))}, so that data was left out.")
    return found
