"""Gives a table's columns to the model's inputs: by name, or in order to a single input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.data.files.sets import CalibrationSet, listed
from quantkit.data.item import required, show_names, show_ports
from quantkit.data.labels import is_id_column, label_columns
from quantkit.data.naming import missing_inputs, ports_by_key
from quantkit.data.tabular.numbers import is_nested
from quantkit.data.tabular.table import Table, describe_columns, find_column, head
from quantkit.errors import DataError, did_you_mean
from quantkit.model.graph import Shape
from quantkit.model.signature import Port, stated_order


@dataclass(frozen=True, kw_only=True)
class Use:
    """How one input is filled from a table."""

    port: Port
    columns: Sequence[int]
    shape: tuple[int, ...] | None  # of a row without the batch axis, or of a whole window; None keeps a cell's own
    steps: int | None = None  # the rows in a window; None where each row is a sample
    time_last: bool = False


def assign(table: Table, ports: Sequence[Port], settings: CalibrationSet) -> list[Use]:
    offered = offered_columns(table, settings)
    needed = required(ports)
    names = [table.names[place] for place in offered]
    by_name = {port: name for name, port in ports_by_key(names, ports).items()}
    missing = missing_inputs(names, ports)
    if len(needed) == 1 and (missing or not _takes_one_column(table, needed[0], by_name[needed[0].name])):
        return [_in_order(table, offered, needed[0], settings)]
    if missing and not (settings.column and len(offered) == len(needed)):
        raise DataError(
            f"{table.origin} has no column for the input {missing[0].name!r}. {describe_columns(table.names)}"
            f"{did_you_mean(missing[0].name, filter(None, names))} The inputs are {show_ports(needed)}."
        )
    if missing:
        if by_name or not stated_order(needed):
            raise DataError(f"Name all columns of {table.origin} as the model's inputs: {show_ports(needed)}.")
        places = dict(zip(stated_order(needed), offered, strict=True))
    else:
        fed = (port for port in ports if port.name in by_name)
        places = {port: _only_column(table, offered, port, by_name[port.name]) for port in fed}
    uses = [_use(table, [place], port, settings) or _misfit(table, [place], port) for port, place in places.items()]
    if len({use.steps for use in uses}) > 1:
        raise DataError(f"The inputs take different numbers of rows: {show_ports(needed)}. Give arrays by input name.")
    return uses


def offered_columns(table: Table, settings: CalibrationSet) -> list[int]:
    """Those that the user names, or all but the dropped ones and those without a name or a value."""
    dropped = {find_column(table.origin, table.names, wanted) for wanted in listed(settings.drop_column)}
    if settings.column:
        places = [find_column(table.origin, table.names, wanted) for wanted in listed(settings.column)]
    else:
        unnamed = [place for place, name in enumerate(table.names) if not name]
        for place, cells in zip(unnamed, head(table, unnamed) if unnamed else (), strict=True):
            if all(cell is None or not str(cell).strip() for cell in cells):
                dropped.add(place)
        places = list(range(len(table.names)))
    return [place for place in places if place not in dropped]


def _only_column(table: Table, offered: Sequence[int], port: Port, name: str) -> int:
    keys = [key for key, named in ports_by_key(table.names, [port]).items() if named == port.name]
    places = [place for place in offered if table.names[place] in keys]
    if len(places) > 1:
        raise DataError(f"{table.origin} has two columns named {name!r}. Rename one.")
    return places[0] if places else table.names.index(name)


def _takes_one_column(table: Table, port: Port, name: str) -> bool:
    """A single input named x may as well take the columns x, y and z."""
    shape = port.shape or ()
    return len(shape) == 0 or shape[-1] == 1 or shape == (None,) or _holds_arrays(table, [table.names.index(name)])


def _holds_arrays(table: Table, columns: Sequence[int]) -> bool:
    if table.separator or len(columns) != 1:
        return False
    return any(is_nested(piece.columns[0]) for piece in table.read(columns, [0]))


def _in_order(table: Table, offered: Sequence[int], port: Port, settings: CalibrationSet) -> Use:
    names = [table.names[place] for place in offered]
    labels = [] if settings.column or not any(names) else [offered[at] for at in label_columns(names)]
    use = _use(table, [place for place in offered if place not in labels], port, settings)
    if use:
        return use
    # The past of a series' target is an input like any other.
    without_ids = [place for place in offered if not (place in labels and is_id_column(table.names[place]))]
    use = _use(table, without_ids, port, settings) if labels else None
    if use and use.steps:
        return use
    if labels and (use or _use(table, offered, port, settings)):
        raise DataError(
            f"{table.origin} fits the input {show_ports([port])} only with "
            f"{show_names([table.names[place] for place in labels])}: that may be a feature, or a label or id while a "
            "feature is missing. If it is a feature, rename it, or list the features with `column=`."
        )
    return _misfit(table, offered, port)


def _misfit(table: Table, columns: Sequence[int], port: Port) -> Use:
    raise DataError(
        f"{table.origin} gives {len(columns)} {'column' if len(columns) == 1 else 'columns'} to the input "
        f"{show_ports([port])}, which takes another number. {describe_columns(table.names)} "
        "Leave a label or an id out with `drop_column=`, or list the features with `column=`."
    )


def _use(table: Table, columns: Sequence[int], port: Port, settings: CalibrationSet) -> Use | None:
    """None if the input cannot take that many columns."""
    width, shape = len(columns), port.shape
    if not width:
        return None
    if _holds_arrays(table, columns):
        return Use(port=port, columns=columns, shape=None)
    if shape == ():
        return Use(port=port, columns=columns, shape=()) if width == 1 else None
    if shape is None or (len(shape) == 1 and shape[0] in (None, width) and not settings.length):
        return Use(port=port, columns=columns, shape=(width,))
    batch = (1,) if len(shape) > 1 else ()
    rest = shape[len(batch) :]
    core = [size for size in rest if size != 1]
    is_row = width > 1 if core == [None] else None not in core and math.prod(filter(None, core)) == width
    if is_row and settings.length and shape[0] in (None, settings.length):  # the first axis is time
        return Use(port=port, columns=columns, shape=(-1, *_sizes(rest, width)), steps=settings.length)
    if is_row:
        return Use(port=port, columns=columns, shape=_sizes(rest, width))
    time_axis = _time_axis(table, core, width, port, settings)
    if time_axis is None:
        return None
    steps = _steps(table, core[time_axis], port, settings)
    sizes = iter(-1 if axis == time_axis else width for axis in range(len(core)))
    window = (*batch, *(1 if size == 1 else next(sizes) for size in rest))
    return Use(port=port, columns=columns, shape=window, steps=steps, time_last=time_axis == 1)


def _sizes(shape: Shape, width: int) -> tuple[int, ...]:
    return tuple(width if size is None else size for size in shape)


def _time_axis(
    table: Table, core: Sequence[int | None], width: int, port: Port, settings: CalibrationSet
) -> int | None:
    """Among the axes that are not of size 1, the one that is left when the columns have theirs."""
    if len(core) != 2:
        return 0 if len(core) == 1 and width == 1 else None
    axes = [axis for axis in (0, 1) if core[1 - axis] == width] or ([0, 1] if list(core) == [None, None] else [])
    if settings.layout:
        axes = [axis for axis in axes if axis == (settings.layout == "channels_first")]
    if len(axes) > 1:
        raise DataError(
            f"The input {show_ports([port])} may take the columns of {table.origin} before time or after it. "
            'Give layout = "channels_first" or "channels_last" in a calibration set.'
        )
    return axes[0] if axes else None


def _steps(table: Table, stated: int | None, port: Port, settings: CalibrationSet) -> int:
    steps = stated or settings.length
    if steps is None:
        raise DataError(
            f"The input {show_ports([port])} takes any number of rows of {table.origin}: all as one sequence, or "
            "shorter windows. Give the rows that it sees at once in use as `length=`."
        )
    if settings.length not in (None, steps):
        raise DataError(f"length is {settings.length}, and the model takes {show_ports([port])}. Drop length.")
    return steps
