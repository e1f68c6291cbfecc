"""Decoders are judged in their loop, and the report's figures are those of a loop that is written by hand."""

import json

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

import quantkit
from quantkit.backends.folders.generation_config import generation_config
from quantkit.backends.formats import identify
from quantkit.errors import ModelError
from quantkit.judges.ctc import edit_distance
from quantkit.judges.judge import Pair, Task
from quantkit.judges.transcripts import Transcripts
from quantkit.workloads.generation import WRITTEN
from tests.folders import tiny
from tests.onnx.outcome import session
from tests.onnx.spelled import sample

EMPTY = np.zeros((1, 1, 0, tiny.WIDTH), np.float32)


def figures(report):
    return {figure.name: figure for figure in report.figures}


def block_sizes(result):
    nodes = (node for graph in result.model.values() for node in graph.graph.node)
    return {each.i for node in nodes for each in node.attribute if each.name == "block_size"}


def log_probabilities(path, ids):
    feeds = {"input_ids": ids, "past_key_values.0.key": EMPTY, "past_key_values.0.value": EMPTY}
    return log_softmax(tiny.named(session(path), feeds)["logits"][0], -1)


def test_a_causal_model_has_the_divergence_that_its_file_shows(tmp_path):
    source, judged = tiny.save_causal(tmp_path / "float"), tiny.sentences(8, 40, seed=1)
    held = [{"input_ids": tiny.ids_of(text)} for text in judged]
    result = quantkit.quantize(source, tiny.sentences(40), eval_data=held, recipe="int4", length=32, progress=False)
    result.save(tmp_path / "small")
    sides = [
        [log_probabilities(tmp_path / name / "model.onnx", each["input_ids"]) for each in held]
        for name in ("float", "small")
    ]
    wanted, got = map(np.concatenate, sides)
    found = figures(result.report)
    assert found["KL divergence"].value == pytest.approx((np.exp(wanted) * (wanted - got)).sum(-1).mean(), rel=0.02)
    assert found["same next token"].count == 8 * 40
    assert found["same next token"].value == pytest.approx(np.mean(wanted.argmax(1) == got.argmax(1)), abs=0.01)
    assert [rate.phase for rate in result.report.timing.rates] == ["reading", "writing"]
    assert "tokens/s" in str(result.report)


def test_a_decoder_gets_the_wider_blocks_only_where_it_is_refined(tmp_path, tune):
    tune(refined_int4_block=16)  # rows are short here
    source, options = tiny.save_causal(tmp_path), {"recipe": "int4", "progress": False}
    assert block_sizes(quantkit.quantize(source, tiny.sentences(8), **options)) == {16, 64}
    assert block_sizes(quantkit.quantize(source, **options)) == {32, 64}


@pytest.mark.parametrize("as_folder", [True, False])
def test_a_fault_that_only_a_step_shows_fails_the_report(tmp_path, as_folder):
    source, broken = tiny.save_causal(tmp_path / "float"), tiny.save_causal(tmp_path / "broken")
    model = onnx.load(broken / "model.onnx")
    (join,) = (node for node in model.graph.node if "past_key_values.0.value" in node.input)
    model.graph.node.insert(0, onnx.helper.make_node("Exp", [join.input[0]], ["spoilt"]))
    join.input[0] = "spoilt"
    onnx.save(model, broken / "model.onnx")
    ids = tiny.ids_of(tiny.sentences(1)[0])
    np.testing.assert_array_equal(*(log_probabilities(each / "model.onnx", ids) for each in (source, broken)))
    paths = (source, broken) if as_folder else (source / "model.onnx", broken / "model.onnx")
    assert quantkit.compare(*paths, tiny.sentences(8, 128), length=128, progress=False).holds is False


def test_a_padded_batch_is_judged_as_it_is_given(tmp_path):
    source = tiny.save_causal(tmp_path / "float")
    batches = [{"input_ids": np.random.default_rng(seed).integers(0, tiny.WORDS, (3, 7))} for seed in range(4)]
    assert figures(quantkit.quantize(source, batches, progress=False).report)["same next token"].count == 4 * 3 * 7


def test_long_windows_are_kept_out_though_they_are_few(tmp_path):
    source = tiny.save_causal(tmp_path / "float")
    report = quantkit.quantize(source, tiny.sentences(8, 256), length=256, recipe="int4", progress=False).report
    assert (report.samples_judged, report.judged_on) == (2, "kept out of calibration")


def test_an_encoder_and_its_decoder_write_the_words_that_the_report_counts(tmp_path):
    source, judged = tiny.save_translator(tmp_path / "float"), tiny.sentences(24, seed=1)
    result = quantkit.quantize(source, tiny.sentences(16), eval_data=judged, recipe="int4", progress=False)
    result.save(tmp_path / "small")
    pairs = list(zip(tiny.translations(source, judged), tiny.translations(tmp_path / "small", judged), strict=True))
    edits = [edit_distance(np.array(wanted), np.array(got)) for wanted, got in pairs]
    found = figures(result.report)
    assert 0 < edits.count(0) < len(judged)
    assert found["same whole text"].value == pytest.approx(edits.count(0) / len(judged))
    lengths = [len(wanted) for wanted, _ in pairs]
    assert found["same words"].value == pytest.approx(1 - np.minimum(edits, lengths).sum() / sum(lengths))
    assert found["same words"].floor is None
    assert found["same next token"].count == sum(len(wanted) for wanted, _ in pairs)
    assert not [unit.name for unit in result.report.units if unit.weights > 1000 and unit.mode == "float"]


@pytest.mark.parametrize("save", [tiny.save_causal, tiny.save_translator])
def test_without_samples_the_loop_is_still_timed(tmp_path, save):
    timing = quantkit.quantize(save(tmp_path), recipe="weight_only", progress=False).report.timing
    assert timing.made_up_inputs
    assert [rate.phase for rate in timing.rates] == ["reading", "writing"]


def test_a_transcript_has_a_floor_that_one_looping_text_cannot_break():
    judge = Transcripts(task=Task.LANGUAGE, reason="", views={}, output="logits", tokens=None, floor=0.85)

    def words(*texts):
        sides = ([{"logits": np.eye(4, dtype="f")[None], WRITTEN: np.array(side)} for side in pair] for pair in texts)
        return judge.figures([judge.tally(Pair(sample(), *pair)) for pair in sides])[0]

    said, loop = list(range(10)), [1, 2] * 50
    assert words(*[(said, said)] * 9, (said, loop), (loop, said)).value == pytest.approx(0.9)
    assert words(*[(said, [*said[:8], 0, 0])] * 10).fails


def test_a_decoder_whose_first_token_is_not_stated_is_refused(tmp_path):
    source = tiny.save_translator(tmp_path)
    (source / "config.json").write_text("{}")
    with pytest.raises(ModelError, match="decoder_start_token_id"):
        quantkit.quantize(source, recipe="int4")


def test_a_graph_that_the_loop_never_calls_is_refused(tmp_path):
    source = tiny.save_causal(tmp_path)
    onnx.save(tiny.encoder(), source / "vision_encoder.onnx")
    with pytest.raises(ModelError, match="does not call the graph 'vision_encoder'"):
        quantkit.quantize(source, recipe="int4")


def test_whisper_names_its_language_and_its_task_first(tmp_path):
    source = tiny.save_translator(tmp_path)
    stated = {"is_multilingual": True, "lang_to_id": {"<|de|>": 7, "<|en|>": 6}, "no_timestamps_token_id": 9}
    stated |= {"task_to_id": {"translate": 4, "transcribe": 5}, "suppress_tokens": [3], "eos_token_id": [2, 8]}
    (source / "generation_config.json").write_text(json.dumps(stated))
    config = generation_config(identify(source))
    assert (config.prompt, config.ends, config.never) == (((1,), (6, 7), (5,), (9,)), (2, 8), (3,))
    report = quantkit.compare(source, source, tiny.sentences(4), progress=False)
    assert figures(report)["same words"].value == 1
