"""Which of the graphs that a checkpoint can become are the ones to quantize."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from quantkit.backends.folders.layout import find_layout
from quantkit.data.files.model_folder import ModelFolder
from quantkit.model.backend import ModelSource
from quantkit.model.target import Target

_MERGED, _SEPARATE = ("decoder_model_merged",), ("decoder_model", "decoder_with_past_model")


@dataclass(frozen=True, kw_only=True)
class Loader:
    """What is known of the library that will load the result."""

    is_genai: bool = False  # for a causal model that its builder knows
    is_transformers_js: bool = False
    graphs: Collection[str] | None = None  # of a result that exists already

    @classmethod
    def of(cls, target: Target, result: ModelSource | None) -> Self:
        if result and result.gives_folder and isinstance(result.model, Path):
            layout = find_layout(result.model, quantized=True)
            return cls(is_genai=layout.is_for_genai, graphs=frozenset(layout.graphs))
        # GenAI's graphs use operators that only ONNX Runtime itself has.
        is_genai = target.for_onnxruntime and not target.runtime
        return cls(is_genai=is_genai, is_transformers_js=target.for_transformers_js)

    def spare_files(self, files: Collection[str], folder: Path) -> set[str]:
        """Optimum writes a decoder twice: as two graphs, and merged. `folder` has the model's config.json."""
        graphs = {file: Path(file).name.partition(".onnx")[0] for file in files}
        if not {*_MERGED, *_SEPARATE} <= set(graphs.values()):
            return set()
        if self.graphs is not None:
            spare = {*_MERGED, *_SEPARATE}.difference(self.graphs)
        else:
            spare = set(_SEPARATE if self.is_transformers_js or _optimum_runs_merged(folder) else _MERGED)
        return {file for file, graph in graphs.items() if graph in spare}


def _optimum_runs_merged(folder: Path) -> bool:
    """It makes the first, empty cache with heads that divide the model's width. T5's may have another size."""
    config = ModelFolder(folder).config("config.json")
    head, heads, width = (config.get(key) for key in ("d_kv", "num_heads", "d_model"))
    return not (isinstance(head, int) and isinstance(heads, int)) or head * heads == width
