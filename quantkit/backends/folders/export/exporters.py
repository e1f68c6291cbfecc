"""Loads a checked checkpoint, and hands it to GenAI's builder or to Optimum. It runs in a child process."""

import logging
import shutil
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model
from optimum.exporters.tasks import TasksManager

from quantkit.backends.folders.export.agreement import MOST_ERROR, answers_of, relative_error
from quantkit.backends.folders.layout import GENAI_CONFIG
from quantkit.data.files.model_folder import ModelFolder
from quantkit.errors import ModelError

_AS_MODULE = "load it in Python, wrap it in a torch.nn.Module, and pass that with samples of its inputs"
_FEATURES, _CAUSAL = "feature-extraction", "text-generation"
_PROBE_TOKENS = 32
_MOST_DIFFERENCE = 0.05  # of one output from PyTorch's. Rounding leaves up to 0.001 in a language model's logits.


def export(folder: Path, label: str, output: Path, for_genai: bool, has_code: bool) -> None:
    transformers.set_seed(0)
    kind = _class_of(folder, label, has_code)
    task = _task_of(kind, label)
    model = _load(kind, task, folder, label)
    if for_genai and task == _CAUSAL and ModelFolder(folder).has_tokenizer:
        tokens = torch.randint(model.config.get_text_config().vocab_size, (1, _PROBE_TOKENS))
        with torch.no_grad():
            logits = model(tokens).logits.numpy()
        del model  # the builder loads its own
        if _built_for_genai(folder, output):
            _check_genai(output, tokens.numpy(), logits, label)
            return
        model = _load(kind, task, folder, label)
    _export_by_optimum(model, task, output, label)


def _class_of(folder: Path, label: str, has_code: bool) -> Any:
    files = ModelFolder(folder)
    config = files.config("config.json")
    model_type, names = config["model_type"], config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    kind = getattr(transformers, name, None)
    is_known = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if has_code and not (is_known and model_type in transformers.CONFIG_MAPPING):
        raise ModelError(
            f"{label} needs the Python code that comes with it (auto_map in its config.json), and quantkit never runs "
            f"a model's code. If you trust that code, {_AS_MODULE}."
        )
    if model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{label} has the architecture {model_type!r}, which transformers {transformers.__version__} does not "
            "know. Export it to ONNX with a tool that does, and give that folder."
        )
    # An embedding model drops the head that it was first trained with.
    use = files.config("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    if files.find("modules.json") and use == "SentenceTransformer" and not name.endswith("EncoderModel"):
        return transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    if not is_known:
        raise ModelError(
            f"The config.json of {label} names no class of transformers under architectures (it has {names!r}). "
            "Load it with the class that you use, and pass that model."
        )
    return kind


def _task_of(kind: Any, label: str) -> str:
    try:
        # Optimum would take BART's decoder for a head that fills masks.
        writes = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING.get(kind.config_class, None) is kind
        task: str = "text2text-generation" if writes else TasksManager.infer_task_from_model(kind)
    except ValueError:
        raise _no_exporter(kind.__name__, label) from None
    return task


def _no_exporter(name: str, label: str) -> ModelError:
    return ModelError(
        f"{label} is a {name}, an architecture that Optimum cannot export. Give a folder of its ONNX graphs, or "
        f"{_AS_MODULE}."
    )


def _load(kind: Any, task: str, folder: Path, label: str) -> Any:
    try:
        model, loading = kind.from_pretrained(folder, dtype=torch.float32, weights_only=True, output_loading_info=True)
    except Exception as error:
        if _is_from_unpickling(error):
            raise ModelError(
                f"The .bin file of {label} is damaged, or holds more than tensors, and quantkit unpickles nothing "
                "else. Download it again, or save the model as safetensors."
            ) from error
        cause = " ".join(str(error).replace(str(folder), label).split())[:300].rstrip(".")
        raise ModelError(f"{label} cannot be loaded: {cause}. Download the checkpoint again.") from error
    # transformers fills what is missing with random numbers. The features leave the pooler out.
    missing = sorted(key for key in loading["missing_keys"] if not (task == _FEATURES and key.startswith("pooler.")))
    missing = [key for key in missing if not key.endswith("masked_spec_embed")]  # used only in training
    if missing:
        raise ModelError(
            f"{label} lacks {len(missing)} of the weights of a {kind.__name__}, such as {missing[0]!r}. "
            "Check that its config.json and its weights belong together."
        )
    return model.eval()


def _is_from_unpickling(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, UnpicklingError) or _is_from_unpickling(error.__context__))


def _built_for_genai(folder: Path, output: Path) -> bool:
    """False if the builder does not know the architecture."""
    from onnxruntime_genai.models import builder

    job = (None, str(folder), str(output), "fp32", "cpu", str(output.with_name("cache")))
    try:
        builder.create_model(*job, **builder.parse_extra_options(*job, ["hf_remote=false", "hf_token=false"]))
    except NotImplementedError:
        shutil.rmtree(output)
        return False
    return True


def _check_genai(output: Path, tokens: Any, logits: Any, label: str) -> None:
    """The builder writes its graph from the settings that it knows, and passes over any other in silence."""
    decoder = ModelFolder(output).config(GENAI_CONFIG)["model"]["decoder"]
    positions = np.arange(tokens.size)[None]
    feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": positions}
    found = answers_of(output / decoder["filename"], feeds, ["logits"], {"kv_cache_dim": decoder["head_size"]})[0]
    if not (error := relative_error(logits, found)) <= MOST_ERROR:
        raise ModelError(
            f"The graph that GenAI's builder makes of {label} answers {error:.0%} off from PyTorch. Export it with "
            "`optimum-cli export onnx --task text-generation-with-past`, and give that folder."
        )


def _export_by_optimum(model: Any, task: str, output: Path, label: str) -> None:
    try:
        tasks = TasksManager.get_supported_tasks_for_model_type(
            model.config.model_type, "onnx", library_name="transformers"
        )
    except KeyError:
        tasks = {}
    if task not in tasks:
        raise _no_exporter(type(model).__name__, label)
    with_cache = model.can_generate() and f"{task}-with-past" in tasks
    model.config.use_cache = with_cache
    if task == "text-classification" and model.config.pad_token_id is None:  # as a decoder's head needs for a batch
        model.config.pad_token_id = _tokenizer(model).pad_token_id
    complaints = _Complaints()
    logging.getLogger("optimum").addHandler(complaints)
    transformers.logging.get_logger().addHandler(complaints)
    onnx_export_from_model(model, output, task=f"{task}-with-past" if with_cache else task, atol=_MOST_DIFFERENCE)
    if complaints.is_off:
        raise ModelError(
            f"The graphs that Optimum makes of {label} answer otherwise than PyTorch. Export it to ONNX with another "
            "tool, and give that folder."
        )


def _tokenizer(model: Any) -> Any:
    return transformers.AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)


class _Complaints(logging.Handler):
    """Optimum runs its graphs against PyTorch, but only logs that they differ."""

    is_off = False

    def emit(self, record: logging.LogRecord) -> None:
        self.is_off |= "is not within the set tolerance" in record.getMessage()
