"""Fetches a model from the Hugging Face Hub into its usual cache: only the files that the export needs."""

import importlib.util
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from quantkit.backends.folders.export import checkpoint
from quantkit.backends.folders.export.child import child
from quantkit.backends.folders.export.kinds import ADAPTER_CONFIG, WEIGHTS
from quantkit.backends.folders.export.loader import Loader
from quantkit.backends.folders.layout import GENAI_CONFIG, is_variant, stays_inside
from quantkit.backends.worker import Worker
from quantkit.errors import ModelError, missing_extra


def export(name: str, output: Path, *, loader: Loader, progress: bool) -> None:
    """Where a repository has both, its checkpoint is the original, and its graphs were made for some other runtime."""
    if not importlib.util.find_spec("huggingface_hub"):
        raise missing_extra("huggingface", f"{name} is no file or folder here. Fetching it from the hub")
    with child("The hub's client", online=True) as worker:
        files = worker.call(_listing, name)
        graphs = [] if any(weights in files for weights in WEIGHTS) else float_graphs(files)
        if not graphs and set(files).isdisjoint((*WEIGHTS, ADAPTER_CONFIG)):
            raise ModelError(
                f"{name} has neither a checkpoint of transformers nor float ONNX graphs at its top or in onnx/. "
                "Name the repository of the float model."
            )
        sides = [file for file in files if checkpoint.is_side_file(file) or file in (GENAI_CONFIG, ADAPTER_CONFIG)]
        if not {"config.json", GENAI_CONFIG, ADAPTER_CONFIG}.intersection(sides) and not graphs:
            raise checkpoint.no_config(name)
        folder = _fetch(worker, name, sides or graphs, progress)
        if graphs:
            graphs = sorted(set(graphs) - loader.spare_files(graphs, folder))
            _fetch(worker, name, graphs, progress)
        else:
            checkpoint.check_config(folder, name)  # before the large files
            first = next(weights for weights in WEIGHTS if weights in files)
            _fetch(worker, name, [first], progress)
            _fetch(worker, name, checkpoint.shards(folder, first), progress)
    if not graphs:
        checkpoint.export(folder, name, output, loader=loader, progress=progress)
        return
    for file in (*sides, *graphs):  # the snapshot may hold more, from other programs' downloads
        (output / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / file, output / file)


def float_graphs(files: Collection[str]) -> list[str]:
    """With their external weights, which exporters name after them: model.onnx_data, or model.onnx.data."""
    for place in (".", "onnx"):
        beside = [path for path in map(PurePosixPath, files) if str(path.parent) == place]
        graphs = [path for path in beside if path.suffix == ".onnx" and not is_variant(path.stem)]
        if graphs:
            return sorted(str(path) for path in beside if path.name.startswith(tuple(each.name for each in graphs)))
    return []


def _fetch(worker: Worker, name: str, files: Iterable[str], progress: bool) -> Path:
    """Returns the snapshot's folder."""
    folders = set()
    for file in tqdm(sorted(files), f"Fetching {name}", unit="file", leave=False, disable=None if progress else True):
        folders.add(worker.call(_download, name, file).parents[file.count("/")])
    if len(folders) > 1:
        raise ModelError(f"{name} was changed during its download. Run the command again.")
    return folders.pop()


# What follows runs in the child.


def _listing(name: str) -> list[str]:
    """Without a network, it is what the cache holds."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    with _explained(name):
        try:
            files = [sibling.rfilename for sibling in hub.model_info(name, timeout=60).siblings or ()]
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise
        except Exception:  # each version of the client has the errors of another HTTP library
            config = hub.try_to_load_from_cache(name, "config.json")
            if not isinstance(config, str):
                raise
            folder = Path(config).parent
            files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
            if set(files).isdisjoint(WEIGHTS) and not float_graphs(files):
                raise
    return [file for file in files if stays_inside(file)]


def _download(name: str, file: str) -> Path:
    import huggingface_hub as hub

    with _explained(name):
        return Path(hub.hf_hub_download(name, file))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{name} is a gated model. Accept its terms on its page on the hub, and log in with `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{name} is no file or folder here, and no model on the Hugging Face Hub. Check the name. "
            "For a private model, log in with `hf auth login`."
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise ModelError(
            f"{name} is no file or folder here, and cannot be fetched from the Hugging Face Hub ({cause}). "
            "Check the name and the network, or give the model's folder."
        ) from error
