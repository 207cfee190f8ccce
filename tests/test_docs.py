"""Runs the Python examples of each page in order, as one script."""

import re
import sys
import types
from pathlib import Path

import pytest

from tests import serving_kit
from towers.exporting.export import export_run

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


def export_the_demo():
    serving_kit.drawn_run("run", "segdecnet", set={"width": 2, "features": 2})
    export_run("run", "exports/demo")
    export_run("run", "exports/demo-onnx", format="onnx")
    serving_kit.picture().save("part.jpg")


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == "serving.md":
        export_the_demo()
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    Path("example.py").write_text(EXAMPLES[page])
    exec(compile(EXAMPLES[page], str(tmp_path / "example.py"), "exec"), vars(script))
    for name, test in list(vars(script).items()):
        if name.startswith("test_"):
            test()
