"""A decoder with a key-value cache: perplexity, tokens per second and its own words, by quantizer."""

import argparse
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from scipy.special import log_softmax
from transformers import AutoConfig, AutoTokenizer

from benchmarks.cost import CommandError, Cost
from benchmarks.markdown import print_machine, print_table
from benchmarks.prose import token_windows
from benchmarks.runtimes import Runner, open_runner, seconds_in_turns
from benchmarks.tools import run_tool
from benchmarks.workspace import Sample, folder, megabytes, save_samples
from quantkit.files import replacing

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTENDERS = ("quantkit", "quantkit int4", "ONNX Runtime dynamic", "ONNX Runtime 4-bit")
QUESTION = "Why is the sky blue?"
WINDOW = 128
JUDGED_WINDOWS = 16
SHOWN_TOKENS = 24
TIMED_TOKENS = 48

Tokens = npt.NDArray[np.int64]


class Decoder:
    """Feeds the model by the input and output names that Optimum's exports made customary."""

    def __init__(self) -> None:
        config = AutoConfig.from_pretrained(REPOSITORY)
        self._entries = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
        self._empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)

    def inputs(self, tokens: Tokens, last_outputs: Sample | None = None) -> Sample:
        cache = [last_outputs[f"present.{entry}"] if last_outputs else self._empty for entry in self._entries]
        seen, total = cache[0].shape[2], cache[0].shape[2] + tokens.shape[1]
        return {
            "input_ids": tokens,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(seen, total)[None],
            **{f"past_key_values.{entry}": values for entry, values in zip(self._entries, cache, strict=True)},
        }

    def generate(self, run: Runner, prompt: Tokens) -> Iterator[int]:
        """The likeliest next token, without end."""
        outputs = run(self.inputs(prompt))
        while True:
            token = int(outputs["logits"][0, -1].argmax())
            yield token
            outputs = run(self.inputs(np.array([[token]]), outputs))

    def perplexity(self, run: Runner, windows: Tokens) -> float:
        scores = (log_softmax(run(self.inputs(window))["logits"][0, :-1], axis=-1) for window in windows)
        chosen = [np.take_along_axis(rows, window.T[1:], 1) for rows, window in zip(scores, windows, strict=True)]
        return float(np.exp(-np.mean(chosen)))

    def export(self, path: Path) -> None:
        import torch
        from transformers import AutoModelForCausalLM, DynamicCache

        class FlatCache(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.lm = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype="float32", attn_implementation="eager")

            def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
                cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
                logits = self.lm(ids, mask, positions, cache, use_cache=True).logits
                return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

        # Tracing takes sizes of 0 and 1 for constants, so the example has several old and new tokens.
        _, heads, _, width = self._empty.shape
        present: Sample = {f"present.{entry}": np.ones((1, heads, 3, width), np.float32) for entry in self._entries}
        example = self.inputs(np.array([[5, 6]]), present)
        axes = {name: {2: "past"} if values.ndim == 4 else {1: "new"} for name, values in example.items()}
        axes |= {"attention_mask": {1: "total"}, "logits": {1: "new"}} | {name: {2: "total"} for name in present}
        with torch.no_grad(), replacing(path) as staged:
            torch.onnx.export(
                FlatCache().eval(),
                tuple(map(torch.from_numpy, example.values())),
                str(staged),
                input_names=[*example],
                output_names=["logits", *present],
                dynamic_axes={name: {0: "batch"} | sizes for name, sizes in axes.items()},
                opset_version=17,
                dynamo=False,
            )


def tokens_per_second(decoder: Decoder, files: Sequence[Path], prompt: Tokens, threads: int) -> list[float]:
    streams = [decoder.generate(open_runner(file, threads), prompt) for file in files]
    return [1 / seconds for seconds in seconds_in_turns([partial(next, stream) for stream in streams], TIMED_TOKENS)]


def rows(tools: Sequence[str], text: Path | None, samples: int) -> Iterator[Sequence[object]]:
    decoder, tokenizer, home = Decoder(), AutoTokenizer.from_pretrained(REPOSITORY), folder("decoder")
    files = {"float": home / "float.onnx"}
    if not files["float"].exists():
        decoder.export(files["float"])
    windows = token_windows(REPOSITORY, text, WINDOW, JUDGED_WINDOWS + samples)
    data = save_samples(map(decoder.inputs, windows[JUDGED_WINDOWS:]), home / "calibration")
    costs: dict[str, Cost] = {}
    for tool in tools:
        try:
            costs[tool] = run_tool(tool, files["float"], data, home / f"{tool}.onnx")
            files[tool] = home / f"{tool}.onnx"
        except CommandError as error:
            yield tool, f"failed: {error}"
    chat = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)
    prompt = np.array([chat["input_ids"]])
    speeds = [tokens_per_second(decoder, [*files.values()], prompt, threads) for threads in (1, os.cpu_count() or 1)]
    for (tool, file), *rates in zip(files.items(), *speeds, strict=True):
        run, cost = open_runner(file, 1), costs.get(tool)
        yield (
            tool,
            f"{decoder.perplexity(run, windows[:JUDGED_WINDOWS]):.2f}",
            f"{megabytes(file):.0f}",
            *(f"{rate:.1f}" for rate in rates),
            f"{cost.cpu_seconds:.0f} s, {cost.peak_mb:.0f} MB" if cost else "",
            tokenizer.decode([*islice(decoder.generate(run, prompt), SHOWN_TOKENS)]),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="UTF-8 prose (default: Python's language reference)")
    parser.add_argument("--samples", type=int, default=32, help=f"windows of {WINDOW} tokens to calibrate on")
    parser.add_argument("--tools", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    options = parser.parse_args()
    print_machine("onnxruntime")
    header = ("Tool", "Perplexity", "MB", "Tokens/s, 1 thread", "Tokens/s, all", "CPU time, memory to make", QUESTION)
    print_table(header, rows(options.tools, options.text, options.samples))


if __name__ == "__main__":
    main()
