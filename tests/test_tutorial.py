"""The tutorial's own files and commands, from an empty folder."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from releases import blank_figures  # noqa: F401
from test_docs import ROOT, blocks

import advdim

PAGE = ROOT / "docs" / "tutorial.md"


@pytest.mark.usefixtures("unchallenged")
def test_the_tutorial_runs_and_gives_what_it_says(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for code in blocks(PAGE, "py"):
        Path(re.match(r"# (\S+)", code)[1]).write_text(code)
    lines = [line for block in blocks(PAGE, "sh") for line in block.splitlines()]
    for line in lines:
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            runpy.run_path(*arguments)
            continue
        status, out, error = command(*arguments)
        assert program == "advdim" and status == line.endswith("# fails"), f"{line}\n{out}\n{error}"
    assert "gate failed: at 20 px, robust accuracy" in out
    assert re.search(r"run: (advdim .*)", *blocks(PAGE, "yaml"))[1] in lines

    before = advdim.open_run("runs/before").summary
    (result,) = before["results"]
    assert result["images"] == 80 and result["accuracy"] > 0.9 and result["size90"] == pytest.approx(6, abs=2)
    assert before["robust_accuracy"][1]["robust_accuracy"] < 0.15
    original, _, picked, last = advdim.open_run("runs/hardened").summary["trade"]
    assert picked["accuracy"] >= original["accuracy"] > last["accuracy"]
