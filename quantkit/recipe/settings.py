"""How to quantize, as typed settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from quantkit.recipe.sizes import size_in_bytes

ModeName = Literal["auto", "static", "dynamic", "weight_only", "float"]
RangeMethod = Literal["mse", "minmax", "average", "percentile", "entropy"]
Rounding = Literal["compensated", "nearest"]
WeightType = Literal["int8", "int8_full", "uint8", "int4"]
ActivationType = Literal["auto", "int8", "uint8", "int16"]
PortType = Literal["auto", "float", "int8", "uint8", "int16"]


@dataclass(frozen=True, kw_only=True)
class UnitSettings:
    """The settings that a rule can change for some units."""

    mode: ModeName = "auto"
    ranges: RangeMethod = "mse"  # for the tensors that the unit writes, and the float ones that it reads
    percentile: float = 99.999
    rounding: Rounding = "compensated"
    weights: WeightType = "int8"  # int8 is ±127
    symmetric_weights: bool = True
    per_channel: bool = True
    block_size: int | None = None  # the weights of a row that share a scale; giving it puts 8-bit weights in blocks too
    int8_blocks: bool = True  # False: only int4 weights are ever in blocks
    bounded_pairs: bool = True  # where the target's kernel can saturate
    bias_correction: bool = True
    equalize: bool = True  # rescale channels between static units
    smooth: bool = True  # move outliers from a matrix product's input into its weights
    activations: ActivationType = "auto"  # auto is the target's own 8-bit type
    symmetric_activations: bool = False


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Changes settings for the units that match all of `name`, `pattern` and `kind` that are given."""

    name: str | None = None
    pattern: str | None = None  # with * and ?, against the whole name
    kind: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Recipe(UnitSettings):
    """Settings for all units, rules for some, and what holds for the model as a whole."""

    rules: Sequence[Rule] = ()  # a later rule wins
    form: Literal["qdq", "operators"] = "qdq"
    io: Literal["float", "int8", "uint8"] = "float"
    input_type: PortType = "auto"  # auto is `io`
    output_type: PortType = "auto"
    integer_only: bool = False
    placement: Literal["table", "effect", "measured"] = "effect"  # by the target's table, effect on outputs, or time
    refine: bool | Literal["auto"] = "auto"  # auto: with 4-bit weights, for a decoder, and for small convolutions
    skip_padding: bool | Literal["auto"] = "auto"  # auto: where no output can tell. True: its padded rows are not read.
    min_sqnr: float | None = None
    min_agreement: float | None = None  # up to 1
    max_size: int | str | None = None  # of the graphs and their weights: bytes, or such as "100MB"
    timing_threads: int = 1
    timing_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by input name

    @property
    def size_limit(self) -> int | None:
        return None if self.max_size is None else size_in_bytes(self.max_size, "The recipe")

    @property
    def takes(self) -> str:
        """The type that the model's float inputs get."""
        return self.io if self.input_type == "auto" else self.input_type

    @property
    def gives(self) -> str:
        """The same for its outputs."""
        return self.io if self.output_type == "auto" else self.output_type

    @property
    def has_integer_ports(self) -> bool:
        return (self.takes, self.gives) != ("float", "float")

    @property
    def leaves_modes_open(self) -> bool:
        """Whether any unit may be spared, so that a result that fails its task would be quantkit's choice."""
        fixes_a_unit = any(rule.settings.get("mode", "float") not in ("auto", "float") for rule in self.rules)
        is_bound = self.integer_only or self.has_integer_ports or self.placement == "table" or fixes_a_unit
        return self.mode == "auto" and not is_bound
