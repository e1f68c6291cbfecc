import re
from pathlib import Path

from quantkit.backends.onnx.ops import OPS

ROOT = Path(__file__).parents[2]


def test_the_onnx_page_names_every_operator():
    assert not set(OPS) - set(re.findall(r"`(\w+)`", (ROOT / "docs/onnx.md").read_text("utf-8")))
