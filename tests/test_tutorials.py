"""Follows each tutorial as a reader would: saves its files, and types its commands."""

import contextlib
import csv
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TENSORFLOW_LINE = re.compile(r"^([IWEF]\d{4} |WARNING|\d{4}-\d\d-\d\d |.*Warning: .*tf\.)", re.M)

# Each test runs many commands, so the usual guard against a hang is too short on a busy machine.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def follow(page, folder):
    """Returns what each command printed, by its text. Only the installing is left out."""
    (folder / "docs").symlink_to(ROOT / "docs")
    with socket.create_server(("127.0.0.1", 0)) as free:
        text = (ROOT / "docs/tutorials" / page).read_text()
        text = text.replace("8501", str(free.getsockname()[1]))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    variables["no_proxy"] = f"127.0.0.1,{variables.get('no_proxy', '')}"
    how = {"cwd": folder, "env": variables, "text": True}
    how |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    printed = []
    with contextlib.ExitStack() as servers:
        for language, block in BLOCK.findall(text):
            if language != "sh":
                (folder / block.split()[1]).write_text(block)
                continue
            for command in block.replace("|\n", "|").splitlines():
                if command.startswith("towers serve"):
                    server = servers.enter_context(subprocess.Popen(command.split(), **how))
                    servers.callback(server.terminate)
                    assert any(line.startswith("Ready") for line in server.stdout)
                elif not command.startswith(("source ", "pip install ")):
                    done = subprocess.run(["bash", "-o", "pipefail", "-c", command], **how)
                    assert done.returncode == command.endswith("# Exits 1."), done.stdout
                    assert not TENSORFLOW_LINE.search(done.stdout), done.stdout
                    printed.append((command, done.stdout))
    return lambda words: [output for command, output in printed if words in command]


def test_from_a_folder_of_parts_to_a_served_model(tmp_path):
    printed = follow("parts.md", tmp_path)
    figures = dict(re.findall(r"^(\w+) +(\S+)$", printed("towers evaluate")[0], re.MULTILINE))
    expected = {"samples": "30", "misses": "0", "false_alarms": "0", "average_precision": "1"}
    assert {name: figures[name] for name in expected} == expected
    with open(tmp_path / "inspected/defects.csv", encoding="utf-8-sig") as file:
        defects = [(Path(row["file"]).name, row["kind"]) for row in csv.DictReader(file)]
    assert defects == [("b.png", "scratch"), ("c.png", "dent")]
    [answer] = json.loads((tmp_path / "answer.json").read_text())["predictions"]
    assert (answer["verdict"], answer["region_count"]) == (True, 1)
    assert '"verdict":true' in printed("grep")[0]


def test_from_an_idea_to_a_checked_model(tmp_path):
    printed = follow("idea.md", tmp_path)
    four, one, original = (re.findall("[0-9a-f]{64}", each) for each in printed("towers train"))
    assert four == one != original and len(four) == 2
    assert "average_precision" in printed("towers compare")[0]


def test_from_a_first_model_to_a_better_one(tmp_path):
    printed = follow("second-week.md", tmp_path)
    assert "the model missed a dent" in printed("draw_weeks.py review")[0]
    update = printed("--init_from")[0]
    assert "40 pictures keep their splits" in update and "New ones: 32 train" in update
    # The one dent that changes lies so near the first threshold that another CPU may flag it.
    assert "and worse on 0. That could be chance" in printed("towers compare")[0]
    assert re.search(r"^misses +0$", printed("towers evaluate")[0], re.MULTILINE)
    assert "false alarm rate 0.05 on" in printed("towers calibrate")[0]
    assert json.loads(printed("cat verdicts")[0])["regions"][0]["kind"] == "scratch"
    assert 'verdict="defective",version="1"} 1.0' in printed("/metrics")[0]
    assert re.search(r"^pass\nreject \d\.\d mm\npass$", printed("camera.py")[0], re.MULTILINE)
