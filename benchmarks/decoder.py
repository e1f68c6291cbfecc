"""A language model in ONNX Runtime GenAI: size, KL divergence from float, and tokens a second."""

import argparse
import dataclasses
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.special import log_softmax
from tokenizers import Tokenizer

import quantkit
from benchmarks.ablation import METHODS, Without, tuned
from benchmarks.markdown import print_machine, print_table
from benchmarks.runtimes import open_runner
from benchmarks.workspace import folder, megabytes
from quantkit.model.arithmetic import Array
from quantkit.recipe.load import resolve_recipe

WINDOW, PROMPT, WRITTEN, ROUNDS = 512, 128, 32, 5


def made(source: Path, text: Path, recipe: quantkit.Recipe, without: Without, name: str) -> Path:
    with tuned(without.tuning):
        result = quantkit.quantize(source, text, recipe=dataclasses.replace(recipe, **without.recipe), progress=False)
    result.save(folder("decoder") / name)
    return folder("decoder") / name


def predictions(model: Path, windows: Array) -> Iterator[Array]:
    """Those for the second half of each window, on which llama.cpp measures its divergence too."""
    layout = json.loads((model / "genai_config.json").read_bytes())["model"]["decoder"]
    empty = np.zeros((1, layout["num_key_value_heads"], 0, layout["head_size"]), np.float32)
    layers = range(layout["num_hidden_layers"])
    cache = {f"past_key_values.{layer}.{part}": empty for layer in layers for part in ("key", "value")}
    run = open_runner(model / "model.onnx", 1)
    for window in windows:
        logits = run({"input_ids": window[None], "attention_mask": np.ones((1, WINDOW), np.int64), **cache})["logits"]
        yield log_softmax(logits[0, WINDOW // 2 : -1], axis=1)


def tokens_a_second(models: Sequence[Path], prompt: Array) -> Array:
    """[models, 2]: the best of a few rounds in turns, for reading and for writing."""
    import onnxruntime_genai as genai

    loaded = []
    for model in models:
        config = genai.Config(str(model))
        config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
        loaded.append(genai.Model(config))
    seconds = np.full((len(models), 2), np.inf)
    for place, model in list(enumerate(loaded)) * ROUNDS:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(min_length=2 * PROMPT, max_length=2 * PROMPT, do_sample=False)
        generator, marks = genai.Generator(model, settings), [time.perf_counter()]
        generator.append_tokens(prompt.astype(np.int32))
        for steps in (1, WRITTEN):
            for _ in range(steps):
                generator.generate_next_token()
            marks.append(time.perf_counter())
        seconds[place] = np.minimum(seconds[place], np.diff(marks))
    return np.array([PROMPT, WRITTEN]) / seconds


def rows(source: Path, results: Sequence[Path], judged: Path) -> Iterator[Sequence[object]]:
    ids = np.array(Tokenizer.from_file(str(source / "tokenizer.json")).encode(judged.read_text("utf-8")).ids)
    windows = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
    wanted = list(predictions(source, windows))
    for model, rates in zip((source, *results), tokens_a_second((source, *results), ids[:PROMPT]), strict=True):
        figures = [
            ((np.exp(first) * (first - second)).sum(1).mean(), np.mean(first.argmax(1) == second.argmax(1)))
            for first, second in zip(wanted, wanted if model is source else predictions(model, windows), strict=True)
        ]
        divergence, same = np.mean(figures, 0)
        size = megabytes(model / "model.onnx")
        yield model.name, f"{size:.1f}", f"{divergence:.3g}", f"{same:.1%}", *(f"{rate:.0f}" for rate in rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a float folder from GenAI's builder")
    parser.add_argument("text", type=Path, help="to calibrate on")
    parser.add_argument("judged", type=Path, help="another text, of a few thousand tokens")
    parser.add_argument("--recipes", nargs="*", default=["default", "int4"], help="presets or files")
    parser.add_argument("--without", nargs="+", choices=METHODS, default=[], help="each recipe again without these")
    parser.add_argument("--also", nargs="+", type=Path, default=[], help="folders that are made already, by any tool")
    options = parser.parse_args()
    results = []
    for recipe in options.recipes:
        for method in (None, *options.without):
            name = Path(recipe).stem + (f" without {method}" if method else "")
            without = METHODS[method] if method else Without()
            results.append(made(options.model, options.text, resolve_recipe(recipe), without, name))
    print_machine("onnxruntime", "onnxruntime-genai")
    header = ("Result", "MB", "KL divergence", "Same next token", "Read, tokens/s", "Write, tokens/s")
    print_table(header, rows(options.model, [*results, *options.also], options.judged))


if __name__ == "__main__":
    main()
