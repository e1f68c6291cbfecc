"""An encoder with its decoder, run by Optimum: KL divergence, words and speed, beside ONNX Runtime's dynamic form."""

import argparse
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import soundfile
import torch
from onnxruntime.quantization import quantize_dynamic
from optimum.onnxruntime import ORTModelForSeq2SeqLM, ORTModelForSpeechSeq2Seq
from transformers import AutoFeatureExtractor, AutoTokenizer, LogitsProcessor

from benchmarks.cost import cost_of
from benchmarks.markdown import print_machine, print_table
from benchmarks.runtimes import seconds_in_turns
from benchmarks.workspace import folder
from quantkit.judges.ctc import edit_distance

MERGED = ("encoder_model.onnx", "decoder_model_merged.onnx")
SEPARATE = ("encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx")
MOST_TOKENS, TIMED_SAMPLES, ROUNDS = 64, 4, 3


class Course(LogitsProcessor):
    """Keeps each step's distribution. With `tokens`, it holds the model to them."""

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self.rows: list[Any] = []
        self._tokens = tokens

    def __call__(self, written: Any, scores: Any) -> Any:
        self.rows.append(scores[0].log_softmax(-1).clamp(min=-1e4))
        if not self._tokens:
            return scores
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(self._tokens[len(self.rows) - 1]), 0)


def dynamic_peer(source: Path, out: Path, graphs: Sequence[str]) -> Path:
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.onnx*"), dirs_exist_ok=True)
    options = {"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT}
    for name in graphs:
        operators = ["Gather", "Gemm", "MatMul"]
        quantize_dynamic(source / name, out / name, operators, per_channel=True, extra_options=options)
    return out


def inputs_of(source: Path, data: Path) -> list[Any]:
    if data.is_file():
        tokenizer = AutoTokenizer.from_pretrained(source)
        return [tokenizer(line, return_tensors="pt") for line in data.read_text(encoding="utf-8").splitlines()]
    extractor = AutoFeatureExtractor.from_pretrained(source)
    sounds = map(soundfile.read, sorted(data.glob("*.wav")))
    return [extractor(sound, sampling_rate=rate, return_tensors="pt") for sound, rate in sounds]


def written(model: Any, inputs: Any, course: Course | None = None) -> list[int]:
    return model.generate(**inputs, max_new_tokens=MOST_TOKENS, logits_processor=[course or Course()])[0].tolist()


def rows(folders: dict[str, Path], source: Path, judged: Path, graphs: Sequence[str]) -> Iterator[Sequence[object]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    loader = ORTModelForSeq2SeqLM if judged.is_file() else ORTModelForSpeechSeq2Seq
    models = {
        tool: loader.from_pretrained(path, session_options=options, use_merged=graphs == MERGED)
        for tool, path in folders.items()
    }
    tokenizer, samples = AutoTokenizer.from_pretrained(source), inputs_of(source, judged)
    sums, scripts = {tool: np.zeros(5) for tool in models}, []

    def words(tokens: list[int]) -> Any:
        return np.array(tokenizer.decode(tokens, skip_special_tokens=True).split(), str)

    for inputs in samples:
        text = words(written(models["float"], inputs, course := Course()))
        wanted = torch.stack(course.rows)
        scripts.append(wanted.argmax(-1).tolist())
        for tool in list(models)[1:]:
            written(models[tool], inputs, held := Course(scripts[-1]))
            got = torch.stack(held.rows)
            same = int((wanted.argmax(-1) == got.argmax(-1)).sum())
            edits = edit_distance(text, words(written(models[tool], inputs))) if same < len(got) else 0
            sums[tool] += [float((wanted.exp() * (wanted - got)).sum()), same, len(got), edits, len(text)]

    def some(model: Any) -> None:
        for inputs, script in zip(samples[:TIMED_SAMPLES], scripts, strict=False):
            written(model, inputs, Course(script))

    seconds = seconds_in_turns([partial(some, model) for model in models.values()], ROUNDS)
    for (tool, path), time in zip(folders.items(), seconds, strict=True):
        divergence, same, tokens, edits, count = sums[tool]
        figures = (
            (f"{divergence / tokens:.5f}", f"{same / tokens:.1%}", f"{edits:.0f} of {count:.0f}")
            if tokens
            else ("",) * 3
        )
        size = sum((path / name).stat().st_size for name in graphs) / 1e6
        yield tool, *figures, f"{seconds[0] / time:.2f}x", f"{size:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from `optimum-cli export onnx`")
    parser.add_argument("data", type=Path, help="to calibrate on: a file with a text on each line, or a folder of WAV")
    parser.add_argument("judged", type=Path, help="others of the same kind; sound at the model's rate")
    parser.add_argument("--result", type=Path, help="a folder that quantkit has made already")
    parser.add_argument("--separate", action="store_true", help="run the two decoders, and not the merged one")
    options = parser.parse_args()
    graphs = SEPARATE if options.separate else MERGED
    torch.set_num_threads(1)
    home = folder("encoder_decoder", options.model.name)
    result = options.result or home / "quantkit"
    print_machine("onnxruntime", "optimum-onnx")
    if not options.result:
        command = Path(sys.executable).with_name("quantkit")
        print(cost_of(command, "quantize", options.model, "--data", options.data, "-o", result, "--quiet"))
    folders = {"float": options.model, "quantkit": result}
    folders["ONNX Runtime dynamic"] = dynamic_peer(options.model, home / "dynamic", graphs)
    header = ("Tool", "KL divergence", "Same next token", "Words that differ", "Speed", "MB")
    print_table(header, rows(folders, options.model, options.judged, graphs))


if __name__ == "__main__":
    main()
