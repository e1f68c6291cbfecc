"""A checkpoint of each kind goes through the command line, and its result through the library that loads it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai
import pytest
import soundfile
import torch
import transformers
from optimum import onnxruntime as optimum
from sentence_transformers import SentenceTransformer

from quantkit.cli import main
from tests.loaders import checkpoints

TEXTS = checkpoints.sentences(3, seed=1)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(checkpoints.sentences(48)))
    return tmp_path / "text.txt"


def quantized(model, data, *flags):
    output = model.with_name("result")
    assert main(list(map(str, ["quantize", model, "--data", data, "-o", output, *flags]))) == 0
    files = [file for file in output.rglob("*") if file.is_file()]
    assert not any(os.fsencode(place) in file.read_bytes() for file in files for place in (model, "quantkit-"))
    assert not (output / "model.safetensors").exists()
    size = sum(file.stat().st_size for file in files if ".onnx" in file.name)
    assert size < 0.7 * (model / "model.safetensors").stat().st_size
    return output


def assert_near(found, wanted):
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert found.shape == wanted.shape
    assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)


def assert_generates_alike(served, source, inputs):
    """Step by step with its cache. PyTorch then scores the same tokens, so a near tie does not part the two."""
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    written = served.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    tokens = written.sequences[:, :-1]
    given = {**inputs, "decoder_input_ids": tokens} if source.config.is_encoder_decoder else {"input_ids": tokens}
    with torch.no_grad():
        assert_near(torch.stack(written.logits, 1), source(**given).logits[:, -len(written.logits) :])


def test_sentence_transformers_and_optimum_load_an_encoder(tmp_path, text):
    source = checkpoints.sentence_encoder(tmp_path / "source")
    result = quantized(source, text)
    served = SentenceTransformer(str(result), backend="onnx", model_kwargs={"export": False})
    assert_near(served.encode(TEXTS), SentenceTransformer(str(source)).encode(TEXTS))
    inputs = transformers.AutoTokenizer.from_pretrained(result)(TEXTS[0], return_tensors="pt")
    wanted = transformers.AutoModel.from_pretrained(source)(**inputs).last_hidden_state.detach()
    assert_near(optimum.ORTModelForFeatureExtraction.from_pretrained(result)(**inputs).last_hidden_state, wanted)


def test_genai_loads_a_causal_model(tmp_path, text):
    source = checkpoints.llama(tmp_path / "source")
    model = onnxruntime_genai.Model(str(quantized(source, text, "--length", 32)))
    tokens = onnxruntime_genai.Tokenizer(model).encode(TEXTS[0])
    assert list(tokens) == transformers.AutoTokenizer.from_pretrained(source)(TEXTS[0]).input_ids
    generator = onnxruntime_genai.Generator(model, onnxruntime_genai.GeneratorParams(model))
    generator.append_tokens(tokens)
    logits = []
    for _ in range(6):
        logits.append(np.array(generator.get_logits()).ravel())
        generator.generate_next_token()
    written = torch.tensor(generator.get_sequence(0)[None, :-1].astype(np.int64))
    assert_near(logits, transformers.AutoModelForCausalLM.from_pretrained(source)(written).logits[0, -6:].detach())


@pytest.mark.parametrize(("make", "target"), [(checkpoints.llama, "onnx"), (checkpoints.gpt2, "onnxruntime")])
def test_optimum_loads_a_causal_model_that_is_not_for_genai(make, target, tmp_path, text):
    source = make(tmp_path / "source")
    result = quantized(source, text, "--length", 32, "--target", target)
    inputs = transformers.AutoTokenizer.from_pretrained(result)(TEXTS[0], return_tensors="pt")
    served = optimum.ORTModelForCausalLM.from_pretrained(result)
    assert_generates_alike(served, transformers.AutoModelForCausalLM.from_pretrained(source), inputs)


@pytest.mark.parametrize(("head_size", "decoders"), [(32, 1), (16, 2)], ids=["merged", "separate"])
def test_optimum_loads_an_encoder_with_its_decoder(head_size, decoders, tmp_path, text):
    source = checkpoints.t5(tmp_path / "source", head_size)
    result = quantized(source, text, "--count", 4)
    assert len(list(result.glob("decoder*.onnx"))) == decoders
    inputs = transformers.AutoTokenizer.from_pretrained(result)(TEXTS, padding=True, return_tensors="pt")
    served = optimum.ORTModelForSeq2SeqLM.from_pretrained(result)
    assert_generates_alike(served, transformers.AutoModelForSeq2SeqLM.from_pretrained(source), inputs)


def test_optimum_loads_whisper(tmp_path):
    rng, seconds = np.random.default_rng(0), np.arange(32000) / 16000
    sounds = [0.3 * np.sin(rng.uniform(500, 9000) * seconds**2) + rng.normal(0, 0.02, 32000) for _ in range(4)]
    (tmp_path / "sounds").mkdir()
    for number, sound in enumerate(sounds[1:]):
        soundfile.write(tmp_path / "sounds" / f"{number}.wav", sound, 16000)
    source = checkpoints.whisper(tmp_path / "source")
    result = quantized(source, tmp_path / "sounds")
    inputs = transformers.AutoProcessor.from_pretrained(result)(sounds[0], sampling_rate=16000, return_tensors="pt")
    served = optimum.ORTModelForSpeechSeq2Seq.from_pretrained(result)
    assert_generates_alike(served, transformers.AutoModelForSpeechSeq2Seq.from_pretrained(source), inputs)


@pytest.mark.skipif(not shutil.which("node") and "CI" not in os.environ, reason="needs Node.js")
def test_transformers_js_loads_the_result_for_the_web(tmp_path, text):
    source = checkpoints.bert(tmp_path / "source")
    result = quantized(source, text, "--target", "onnxruntime-web")
    assert [file.relative_to(result).as_posix() for file in result.rglob("*.onnx")] == ["onnx/model_quantized.onnx"]
    command = ["node", Path(__file__).with_name("transformers_js.mjs"), sys.prefix, result, *TEXTS]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert_near(json.loads(printed.splitlines()[-1]), SentenceTransformer(str(source)).encode(TEXTS))
