"""Holds the manual to the product. The Python examples of a page run in order, as one script."""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import yaml

from tests import serving_kit
from towers.cli import reference
from towers.cluster.hardware import parse_tf_config
from towers.exporting.export import export_run

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


def test_the_page_of_flags_is_the_parsers():
    assert (ROOT / "docs/flags.md").read_text() == reference.page(), "Run `make flags`."


def test_every_link_leads_to_a_file_and_heading():
    def prose(page):
        return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)

    def anchors(page):
        titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_the_kubernetes_job_tells_each_pod_its_place():
    [text] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/multi-host.md").read_text(), re.DOTALL)
    service, job = yaml.safe_load_all(text)
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    assert service["spec"]["selector"] == {"job-name": name}
    *shell, script = pod["containers"][0]["command"]
    script = script.replace("exec towers", "printenv TF_CONFIG; :")
    variables = os.environ | {"JOB_COMPLETION_INDEX": "1"}
    hosts, index = parse_tf_config(subprocess.check_output([*shell, script], env=variables))
    pods = (f"{name}-{number}" for number in range(job["spec"]["completions"]))
    assert hosts == tuple(f"{each}.{service['metadata']['name']}:2222" for each in pods)
    assert index == 1 and pod["subdomain"] == service["metadata"]["name"]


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
