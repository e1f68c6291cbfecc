"""Reads from a model's side files how its decoder begins and ends a text."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quantkit.backends.folders.layout import GENAI_CONFIG
from quantkit.data.files.model_folder import ModelFolder, side_folder
from quantkit.errors import DataError, ModelError
from quantkit.model.backend import ModelSource
from quantkit.workloads.generation import GenerationConfig


def generation_config(source: ModelSource) -> GenerationConfig:
    """A lone graph needs only the size of its heads, and an unrelated file beside it does no harm."""
    folder = ModelFolder(side_folder(source))
    config = _for_an_encoder(folder) if source.gives_folder else GenerationConfig()
    with suppress(DataError, LookupError, TypeError, ValueError):
        return replace(config, head_size=int(folder.config(GENAI_CONFIG)["model"]["decoder"]["head_size"]))
    return config


def _for_an_encoder(folder: ModelFolder) -> GenerationConfig:
    model = folder.config("config.json")
    try:
        served = folder.config(GENAI_CONFIG).get("model", {})
        layers = (served, model.get("decoder") or {}, model, folder.config("generation_config.json"))
        stated = {key: value for layer in layers for key, value in layer.items() if value is not None}
        banned = [ids[0] for ids in stated.get("bad_words_ids", ()) if len(ids) == 1]
        positions = (stated.get(key) for key in ("max_target_positions", "max_position_embeddings", "n_positions"))
        return GenerationConfig(
            prompt=tuple(map(_ids, _prompt(stated))),
            ends=_ids(stated.get("eos_token_id", ())),
            never=_ids([*stated.get("suppress_tokens", ()), *banned]),
            never_first=_ids(stated.get("begin_suppress_tokens", ())),
            most_tokens=next((int(count) for count in positions if count), None),
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"The configuration in {folder.path} has a token id or a size of the wrong type ({error}). "
            "Put the model's own config.json and generation_config.json there again."
        ) from error


def _prompt(stated: Mapping[str, Any]) -> list[Any]:
    """As `generate` of transformers makes it when it is given nothing but the encoder's input."""
    if "decoder_start_token_id" not in stated:
        return []
    prompt = [stated["decoder_start_token_id"]]
    if "no_timestamps_token_id" not in stated:
        return [*prompt, *([stated["forced_bos_token_id"]] if "forced_bos_token_id" in stated else [])]
    if stated.get("is_multilingual"):  # Whisper names the language that it hears, and then its task
        prompt += [sorted(stated["lang_to_id"].values()), stated["task_to_id"][stated.get("task", "transcribe")]]
    return [*prompt, stated["no_timestamps_token_id"]]


def _ids(stated: Any) -> tuple[int, ...]:
    ids = tuple(map(int, stated if isinstance(stated, list | tuple) else [stated]))
    return tuple(token for token in ids if token >= 0)
