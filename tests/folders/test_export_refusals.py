"""What is told apart or refused before PyTorch is needed. tests/loaders has the exports themselves."""

import importlib.util
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import quantkit
from quantkit.backends.folders.export import checkpoint, hub, program
from quantkit.backends.folders.export.loader import Loader
from quantkit.backends.folders.export.source import needs_export
from quantkit.backends.formats import identify
from quantkit.cli import main
from quantkit.errors import ModelError, QuantkitError
from quantkit.model.target import ModelFormat
from quantkit.pipeline import inspect

CONFIG = {"model_type": "bert", "architectures": ["BertModel"]}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file({"weight": np.ones((8, 8), np.float32)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "Qwen/Qwen2.5-0.5B", "timm/resnet18.a1_in1k"])
def test_a_hub_id_gives_a_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = identify(name)
    assert (source.model, source.format, source.gives_folder) == (name, ModelFormat.ONNX, True)


@pytest.mark.parametrize(
    "name", ["models/typo", "./other/typo", "other/typo/", "a/b/c", "typo", "other/m.onnx", "other/m.PT", "../typo"]
)
def test_a_mistyped_path_is_no_hub_id(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert main(["inspect", name]) == 2
    assert "does not exist" in capsys.readouterr().err


def test_a_path_object_is_never_a_hub_id():
    with pytest.raises(ModelError, match="does not exist"):
        identify(Path("openai/whisper-tiny"))


@pytest.mark.parametrize(
    ("graph", "is_exported"), [("onnx/model.onnx", False), ("model.onnx", False), ("onnx/model_quantized.onnx", True)]
)
def test_float_graphs_come_before_the_checkpoint(folder, graph, is_exported):
    (folder / "onnx").mkdir()
    (folder / graph).touch()
    assert needs_export(identify(folder)) is is_exported


def cut(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])


def sharded(*names):
    def change(folder):
        (folder / "model.safetensors").rename(folder / "model-1.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(names))}))

    return change


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def linked_out(folder):
    (folder.parent / "private.txt").write_text("mine")
    (folder / "vocab.txt").symlink_to(folder.parent / "private.txt")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (cut, "truncated or damaged"),
        (written("model.safetensors", "version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (written("tokenizer.json", "version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (sharded("model-1.safetensors", "model-2.safetensors"), "model-2.safetensors is missing"),
        (sharded("../model-1.safetensors"), "lie beside it"),
        (sharded("model-1.bin"), "must list .safetensors"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no .onnx file, and none of model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (written("config.json", "{"), "cannot be read"),
        (written("config.json", '{"architecture": "resnet18"}'), "no model_type"),
        (written("config.json", json.dumps(CONFIG | {"quantization_config": {"bits": 4}})), "already quantized"),
        (written("adapter_config.json", "{}"), "merge_and_unload"),
        (linked_out, "leads out"),
    ],
)
def test_a_broken_checkpoint_is_named(folder, change, words):
    change(folder)
    with pytest.raises(QuantkitError, match=words):
        inspect(folder)


@pytest.mark.skipif(importlib.util.find_spec("optimum") is not None, reason="the extra is installed")
def test_a_sound_checkpoint_asks_for_the_extra(folder):
    with pytest.raises(QuantkitError, match=r'pip install "\.\[torch\]"'):
        inspect(folder)


def test_a_checkpoint_is_no_quantized_model(folder):
    with pytest.raises(ModelError, match="Check the order"):
        quantkit.compare(folder, folder, [])


def test_bare_weights_are_refused(folder):
    with pytest.raises(ModelError, match="checkpoint's folder"):
        identify(folder / "model.safetensors")


def test_side_files_lose_paths_and_code(folder, tmp_path):
    nested = {"text_config": {"_name_or_path": "/home/me", "_attn_implementation_internal": "some/kernel"}}
    (folder / "config.json").write_text(json.dumps(CONFIG | nested | {"auto_map": {}, "label2id": {"cache_dir": 0}}))
    (folder / "tokenizer_config.json").write_text('{"vocab_file": "/home/me/vocab.txt", "do_lower_case": true}')
    for name in ("modeling.py", "notes.txt", "trainer_state.json", "training_args.bin"):
        (folder / name).touch()
    copy = tmp_path / "copy"
    checkpoint.copy_side_files(folder, copy)
    assert {file.name: json.loads(file.read_text()) for file in copy.iterdir()} == {
        "config.json": CONFIG | {"text_config": {}, "label2id": {"cache_dir": 0}},
        "tokenizer_config.json": {"do_lower_case": True},
    }


@pytest.mark.parametrize(
    ("loader", "head", "kept"),
    [
        (Loader(), 64, ["decoder_model_merged"]),
        (Loader(), 32, ["decoder_model", "decoder_with_past_model"]),
        (Loader(is_transformers_js=True), 32, ["decoder_model_merged"]),
        (Loader(graphs={"encoder_model", "decoder_model"}), 64, ["decoder_model"]),
    ],
)
def test_one_form_of_a_decoder_is_kept(loader, head, kept, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"d_kv": head, "num_heads": 2, "d_model": 128}))
    graphs = ("encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged")
    files = {f"onnx/{graph}.onnx{ending}" for graph in graphs for ending in ("", "_data")}
    left = files - loader.spare_files(files, tmp_path)
    assert left == {file for file in files if Path(file).stem in ("encoder_model", *kept)}


# The hub, as a server on this machine

REPOSITORIES = {
    "maker/graphs": ["config.json", "README.md", "onnx/model.onnx", "onnx/model.onnx_data", "onnx/model_q4.onnx"],
    "maker/adapter": ["adapter_config.json", "adapter_model.safetensors"],
    "maker/gguf": ["config.json", "model.gguf"],
}
COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        name, _, file = path.removeprefix("/api/models").strip("/").partition("/resolve/main/")
        status, headers, body = 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{file.encode().hex()}"'}, b"{}"
        if name == "maker/gated":
            body = json.dumps({"id": name, "siblings": [{"rfilename": "onnx/model.onnx"}]}).encode()
            if file:
                status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif name not in REPOSITORIES:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif not file:
            body = json.dumps({"id": name, "siblings": [{"rfilename": each} for each in REPOSITORIES[name]]}).encode()
        self.send_response(status)
        for header in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield tmp_path / "cache"
        server.shutdown()


def test_only_float_graphs_are_fetched_and_then_found_offline(cache, tmp_path, monkeypatch):
    wanted = ["config.json", "model.onnx", "model.onnx_data"]
    for output in (tmp_path / "online", tmp_path / "offline"):
        hub.export("maker/graphs", output, loader=Loader(), progress=False)
        for folder in (output, cache / "models--maker--graphs" / "snapshots"):
            assert sorted(file.name for file in folder.rglob("*") if file.is_file()) == wanted
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ModelError, match="Check the name and the network"):
        inspect("maker/other")


@pytest.mark.parametrize(
    ("name", "words"),
    [("typo", "no model on the"), ("gated", "Accept its terms"), ("adapter", "LoRA"), ("gguf", "neither")],
)
def test_a_repository_that_cannot_be_used_is_named(cache, name, words):
    with pytest.raises(ModelError, match=words):
        inspect(f"maker/{name}")


# .pt2 files


def archive(path, graph, weights=None):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("m/models/model.json", json.dumps(graph))
        file.writestr("m/data/weights/model_weights_config.json", json.dumps({"config": weights or {}}))
        file.writestr("m/data/constants/model_constants_config.json", '{"config": {}}')
        for name in ("weights/weight_0", "weights/model.pt", "sample_inputs/model.pt", "aotinductor/model/model.so"):
            file.writestr(f"m/data/{name}", "content")
    return path


@pytest.mark.parametrize(
    "graph",
    [
        {"use_pickle": True},
        {"as_custom_obj": {"name": "state"}},
        {"expr_str": "print(1)"},
        {"expr_str": "Add('print(1)')"},
        {"expr_str": "Integer(1).real"},
        {"target": "torch.load"},
        {"target": "torch.ops.aten.from_file.default"},
        {"name": "x = print(1)"},
        {"tensor_values": {"a\nb": {}}},
        {"as_string": "it's"},
        {"in_spec": json.dumps([1, {"context": json.dumps({"__enum__": True})}])},
        {"out_spec": json.dumps([1, {"context": {"default_factory_module": "json"}}])},
    ],
)
def test_a_program_that_could_run_code_is_refused(tmp_path, graph):
    with pytest.raises(ModelError, match="could run as code"):
        inspect(archive(tmp_path / "model.pt2", {"nodes": [graph]}))


def test_the_loader_sees_no_pickle_library_or_guard(tmp_path):
    size = {"expr_str": "Mul(Integer(-2), Symbol('s17', positive=True, integer=True))"}
    graph = {"guards_code": ["print(1)"], "metadata": {"stack_trace": "File 'a'"}, "size": size}
    program.write_checked(archive(tmp_path / "model.pt2", graph), tmp_path / "checked.pt2")
    with zipfile.ZipFile(tmp_path / "checked.pt2") as file:
        assert [name for name in file.namelist() if file.read(name) == b"content"] == ["model/data/weights/weight_0"]
        assert json.loads(file.read("model/models/model.json")) == {"guards_code": [], "metadata": {}, "size": size}


def test_a_cut_program_is_named(tmp_path):
    file = archive(tmp_path / "model.pt2", {})
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(ModelError, match="truncated"):
        inspect(file)
