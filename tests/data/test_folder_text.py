"""Text that is read by the model's folder: its tokenizer, running text and chats."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantkit
from quantkit.data.files import running_text, tokenizer
from quantkit.data.files.tokenizer import token_decoder
from quantkit.errors import DataError
from tests.cli.small_models import save_language_model
from tests.data.spooling import port, samples, write_tokenizer

WORDS = ["a", "b", "c", "d", "é", "user", "assistant", "2025"]
A, B, C, D, E, USER, ASSISTANT, YEAR = range(4, 12)
START, END, PAD = 1, 2, 3
IDS = port("input_ids", (1, None), "int64")
SCORES = (port("logits", (1, None, 12)),)  # which make it the causal model of the folder's config.json
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == "tool" %}{{ raise_exception("no tools") }}{% endif %}
  {{ message.role }} {% generation %}{{ message.content }}{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %} assistant {{ strftime_now("%Y") }}{% endif %}"""
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def folder(tmp_path):
    """Its tokenizer was saved with a padding and a truncation that transformers would not use."""
    path = tmp_path / "model"
    path.mkdir()
    write_tokenizer(path / "tokenizer.json", WORDS)
    description = json.loads((path / "tokenizer.json").read_text())
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    description["added_tokens"] = [{"id": START, "content": "[CLS]", **flags}]
    description["truncation"] = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    (path / "tokenizer.json").write_text(json.dumps(description))
    (path / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "[CLS]"}}))
    (path / "config.json").write_text('{"architectures": ["LlamaForCausalLM"], "vocab_size": 12}')
    return path


def ids(data, folder, takes=IDS, **options):
    return [sample.feeds["input_ids"][0].tolist() for sample in samples(data, takes, folder=folder, **options)[0]]


def windows(data, folder, takes=IDS, **flags):
    return ids(data, folder, takes, outputs=SCORES, **flags)


def written(folder, name, text):
    (folder.parent / name).write_bytes(text.encode())
    return folder.parent / name


@pytest.mark.parametrize(
    ("name", "config", "flags", "length"),
    [
        ("config.json", {}, {}, 512),
        ("config.json", {"max_position_embeddings": 6}, {}, 6),
        ("tokenizer_config.json", {"model_max_length": 7}, {}, 7),
        ("tokenizer_config.json", {"model_max_length": 1e30}, {}, 512),
        ("sentence_bert_config.json", {"max_seq_length": 5}, {}, 5),
        ("sentence_bert_config.json", {"max_seq_length": 5}, {"length": 9}, 9),
    ],
)
def test_a_line_is_cut_where_the_folder_says(folder, name, config, flags, length):
    (folder / name).write_text(json.dumps(config))
    found = ids(written(folder, "lines.txt", "b\n" + "a " * 600), folder, **flags)
    assert found == [[START, B, END], [START, *[A] * (length - 2), END]]


def test_graphs_in_a_subfolder_find_the_files_above_it(folder):
    assert ids(["a"], folder / "onnx") == [[START, A, END]]
    with pytest.raises(DataError, match="Give its tokenizer"):
        ids(written(folder, "lines.txt", "a"), folder / "other")


def test_a_vocabulary_alone_is_converted(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n[PAD]\na\nb\n[MASK]\n")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert ids(["A b"], tmp_path) == [[START, A, B, END]]


@pytest.mark.parametrize(
    "data", [["a b"], np.array(["a b"]), {"text": ["a b"]}, [{"text": "a b", "label": 1}], pa.table({"text": ["a b"]})]
)
def test_texts_from_python_need_no_option(folder, data):
    assert ids(data, folder) == [[START, A, B, END]]


def test_a_table_is_text_only_if_it_has_words(folder):
    assert ids(written(folder, "words.csv", "id,text\n1,a b\n"), folder) == [[START, A, B, END]]
    assert ids(written(folder, "ids.csv", "4,5\n6,7\n"), folder, port("input_ids", (1, 2), "int64")) == [[4, 5], [6, 7]]


def test_broken_side_files_matter_only_where_they_are_needed(folder):
    own = write_tokenizer(folder.parent / "own.json", ["b"])
    for name in ("tokenizer.json", "config.json"):
        (folder / name).write_text("{")
    assert ids([np.array([[7, 8]])], folder) == [[7, 8]]
    assert ids(["b"], folder, tokenizer=own) == [[START, 4, END]]
    assert token_decoder(folder) is None
    with pytest.raises(DataError, match=r"tokenizer\.json is damaged"):
        ids(["b"], folder)


def test_ids_become_words_without_special_tokens(folder):
    assert token_decoder(folder)(np.array([START, A, B])) == "a b"
    assert token_decoder(folder.parent) is None


@pytest.mark.parametrize("text", ["a b\nc\n\nd a b", "\ufeffa b\r\nc\r\n\r\nd a b\r\n"])
def test_running_text_is_cut_across_lines_and_keeps_its_end(folder, text):
    assert windows(written(folder, "notes.txt", text), folder, length=5) == [[START, A, B, C, D], [START, A, B]]


@pytest.mark.parametrize(("adds", "start"), [(False, []), (True, [START])])
def test_a_window_starts_as_the_model_is_served(folder, adds, start):
    description = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(description | {"post_processor": None}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "[CLS]", "add_bos_token": adds}))
    assert windows(["a b"], folder) == [[*start, A, B]]


def test_windows_fit_the_model(folder):
    notes = written(folder, "notes.txt", "a b c d a")
    assert windows(notes, folder, port("input_ids", (1, 4), "int64")) == [[START, A, B, C], [START, C, D, A]]
    assert windows(notes, folder, port("input_ids", (1, 7), "int64")) == [[START, A, B, C, D, A, PAD]]
    (folder / "genai_config.json").write_text('{"model": {"context_length": 4}}')
    assert windows(notes, folder) == windows(notes, folder, length=9) == [[START, A, B, C], [START, D, A]]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text("ab \n", max_size=30), max_size=5), st.integers(1, 12))
def test_passages_lose_nothing_and_stay_short(blocks, size):
    passages = list(running_text._passages(blocks, size))
    assert "".join(passages) == "".join(blocks) or not (passages or "".join(blocks).strip())
    assert all(len(passage) <= 3 * size for passage in passages)


def test_a_long_text_is_read_only_where_windows_are_taken(folder, monkeypatch):
    monkeypatch.setattr(running_text, "MOST_READ_BYTES", 100)
    notes = written(folder, "notes.txt", "a " * 3000 + "é " * 2000 + "c\r\n" * 1900 + "\0" * 300)
    assert windows(notes, folder, length=4, count=3) == [[START, *[word] * 3] for word in (A, E, C)]


def test_each_string_is_a_running_text_and_a_corpus_is_drawn_from(folder):
    assert windows(["a b c d", "d"], folder, length=3) == [[START, A, B], [START, C, D], [START, D]]
    found, warnings = samples(["a"] * 200 + ["b"] * 200, IDS, folder=folder, outputs=SCORES)
    assert (len(found), found[-1].text) == (128, ("[CLS] b",))
    assert "Took 128 of the 400 samples" in warnings[0]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "prompt": "c"},
        CHAT,
        {"Conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"prompt": "a", "completion": "b"},
        {"messages": [CHAT[0], {"role": "assistant", "content": [{"type": "text", "text": "b"}]}]},
    ],
)
def test_a_chat_goes_through_the_template_and_starts_once(folder, record):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    chats = written(folder, "chats.jsonl", f"\ufeff{json.dumps(record)}\r\n\r\n")
    assert windows(chats, folder) == windows([record], folder) == [[START, USER, A, ASSISTANT, B]]


def test_a_question_gets_the_start_of_its_answer_and_no_date_of_today(folder):
    config = {"bos_token": "[CLS]", "chat_template": [{"name": "default", "template": TEMPLATE}]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    pq.write_table(pa.table({"prompt": ["c"], "messages": [CHAT[:1]]}), folder.parent / "chats.parquet")
    assert windows(folder.parent / "chats.parquet", folder) == [[START, USER, A, ASSISTANT, YEAR]]


@pytest.mark.parametrize(
    ("template", "message", "cause"),
    [
        (None, CHAT[0], "no chat template"),
        ("{% if", CHAT[0], "template is damaged"),
        ("{{ messages.clear() }}", CHAT[0], "unsafe"),
        (TEMPLATE, {"role": "tool", "content": "a"}, "fails on sample 0: no tools"),
        (TEMPLATE, {"role": "user"}, "without a role or a text"),
    ],
)
def test_a_chat_that_cannot_be_written_out_is_refused(folder, template, message, cause):
    if template:
        (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(DataError, match=cause):
        windows([[message]], folder)


@pytest.mark.parametrize(
    ("config", "count"),
    [
        ('{"architectures": ["GPT2LMHeadModel"], "vocab_size": 64}', 10),
        ('{"architectures": ["GPT2LMHeadModel"], "vocab_size": 50257}', 40),
        ('{"architectures": ["BertForMaskedLM"], "vocab_size": 64}', 40),
        ('{"architectures": 7', 40),
    ],
)
def test_a_lone_graph_is_causal_by_its_own_config(folder, config, count):
    (folder / "config.json").write_text(config)
    notes = written(folder, "notes.txt", "\n".join(np.random.default_rng(0).choice(WORDS, 40)))
    model = save_language_model(folder / "model.onnx")
    assert quantkit.calibrate(model, notes, tokenizer=folder, length=5).samples == count


def test_the_report_says_what_came_from_the_folder(folder):
    model = save_language_model(folder / "model.onnx")
    texts = [" ".join(words) for words in np.random.default_rng(0).choice(WORDS, (16, 5))]
    report = quantkit.compare(model, model, texts)
    assert "Preprocessing came from the model's folder: its tokenizer, at most 512 tokens." in report.notes


@pytest.mark.parametrize(("room", "passes"), [(2**24, 1), (10, 2)])
def test_the_tokenizer_and_a_table_that_fits_are_read_once(folder, monkeypatch, room, passes):
    table = written(folder, "rows.jsonl", "".join(json.dumps({"text": f"a {word}"}) + "\n" for word in "abcd"))
    expected, calls = windows(table, folder, count=2), []

    def counting(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, **named: calls.append(name) or function(*given, **named))

    counting(running_text, "read_texts")
    counting(tokenizer, "_native")
    monkeypatch.setattr(running_text, "_MOST_HELD_CHARACTERS", room)
    assert windows(table, folder, count=2) == expected
    assert len(expected) == 2
    assert calls == ["_native", *["read_texts"] * passes]
