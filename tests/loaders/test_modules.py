"""A torch.nn.Module or a .pt2 file gives one ONNX file, which answers as the module does."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from distributed import Client
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import quantkit
from quantkit.backends.folders.export import module as exporter
from quantkit.cli import main
from quantkit.data.options import Described
from quantkit.errors import DataError, ModelError

torch.manual_seed(0)
IMAGES, ROWS, LABELS = torch.randn(24, 3, 8, 8), torch.randn(24, 64), torch.randint(10, (24,))


def convolutions():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.Dropout()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 64), nn.Linear(64, 4)

    def forward(self, ids, rows, scale=None):
        return {"scores": self.head(self.table(ids).mean(1) + rows)}


class TakesDict(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["a"] + batch["b"])


def run(model, **feeds):
    return onnxruntime.InferenceSession(model).run(None, {name: x.numpy() for name, x in feeds.items()})[0]


def assert_near(found, wanted):
    wanted = wanted.detach().float().numpy()
    assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


def exported_inputs(module, dataset, tmp_path):
    exporter.export(module, Described(dataset, {}), tmp_path / "model.onnx")
    inputs = onnx.load(tmp_path / "model.onnx").graph.input
    return {port.name: [dim.dim_value or None for dim in port.type.tensor_type.shape.dim] for port in inputs}


def test_a_module_is_quantized_and_left_as_it_was(tmp_path, capfd):
    module = convolutions().double()
    module[4].eval()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    random_state = torch.get_rng_state()
    quantkit.quantize(module, (IMAGES, LABELS), progress=False).save(tmp_path / "out.onnx")
    assert capfd.readouterr() == ("", "")
    assert [part.training for part in module][3:6] == [True, False, True]
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())
    assert module[0].weight.dtype == torch.float64 and module[0].weight.requires_grad
    assert torch.equal(random_state, torch.get_rng_state())
    assert_near(run(tmp_path / "out.onnx", input=IMAGES[:5]), module.float().eval()(IMAGES[:5]))
    content = (tmp_path / "out.onnx").read_bytes()
    assert b"QuantizeLinear" in content and b".py" not in content


def test_a_generator_loses_no_item_and_its_statistics_fit_a_second_export():
    stats = quantkit.calibrate(convolutions(), (image for image in IMAGES), progress=False)
    assert stats.samples == len(IMAGES)
    assert quantkit.quantize(convolutions(), stats=stats, eval_data=IMAGES[:7], progress=False).report.sqnr_db > 25


def test_workers_open_the_export():
    with Client(processes=False, n_workers=1, dashboard_address=None) as client:
        stats = quantkit.calibrate(torch.compile(convolutions()), IMAGES, cluster=client, progress=False)
    assert stats.samples == len(IMAGES)


@pytest.mark.parametrize(
    ("module", "dataset", "shapes"),
    [
        (convolutions(), DataLoader(TensorDataset(IMAGES, LABELS), batch_size=1), {"input": [None, 3, 8, 8]}),
        (nn.Conv2d(3, 4, 1), TensorDataset(IMAGES, LABELS), {"input": [None, 3, 8, 8]}),
        (nn.Conv2d(3, 4, 1), [torch.randn(1, 3, 8, width) for width in (1, 9, 4)], {"input": [None, 3, 8, None]}),
        (nn.Linear(64, 4), list(ROWS.double().numpy()), {"input": [None, 64]}),
        (nn.Linear(64, 4), [{"row": row, "label": 1} for row in ROWS], {"row": [None, 64]}),
        (TakesDict(64, 4), {"a": ROWS, "b": ROWS}, {"a": [None, 64], "b": [None, 64]}),
        (Pair(), [{"rows": ROWS[:3], "ids": LABELS.reshape(3, 8)}], {"ids": [None, None], "rows": [None, 64]}),
        (Pair(), [(LABELS[:5], row, 1) for row in ROWS], {"ids": [None, None], "rows": [None, 64]}),
    ],
)
def test_the_batch_and_what_varies_stay_open(module, dataset, shapes, tmp_path):
    assert exported_inputs(module, dataset, tmp_path) == shapes


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[1] > 4 else 1)


class Deciding(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("module", "dataset", "error", "words"),
    [
        (convolutions(), None, DataError, "torch.export.export"),
        (convolutions(), "photos", DataError, "torch.export.export"),
        (convolutions(), iter(()), DataError, "no samples"),
        (convolutions(), ROWS, DataError, r"fails on the data \(input float32\[2, 64\]\)"),
        (nn.Softmax(1), [ROWS[:4], ROWS[:4], ROWS[:4], ROWS[:4]], DataError, "both as a batch and as one sample"),
        (Branching(64, 4), [ROWS[None, :3], ROWS[None, :9]], ModelError, "answers otherwise"),
        (torch.jit.script(nn.Linear(64, 4)), ROWS, ModelError, "no TorchScript"),
        (Deciding(64, 64), ROWS, ModelError, "cannot export"),
    ],
)
def test_what_cannot_be_exported_is_named(module, dataset, error, words, capfd):
    with pytest.raises(error, match=words):
        quantkit.quantize(module, dataset, progress=False)
    assert capfd.readouterr() == ("", "")


def test_a_program_is_quantized_from_a_file_and_from_memory(tmp_path):
    module = convolutions().eval()
    program = torch.export.export(module, (IMAGES[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, tmp_path / "model.pt2")
    np.save(tmp_path / "images.npy", IMAGES.numpy())
    command = ["quantize", tmp_path / "model.pt2", "--data", tmp_path / "images.npy", "-o", tmp_path / "file.onnx"]
    assert main(list(map(str, command))) == 0
    quantkit.quantize(program, IMAGES, progress=False).save(tmp_path / "memory.onnx")
    for name in ("file.onnx", "memory.onnx"):
        assert_near(run(tmp_path / name, input=IMAGES[:3]), module(IMAGES[:3]))
