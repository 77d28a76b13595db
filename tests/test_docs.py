import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from releases import blank_figures  # noqa: F401

import advdim
from advdim.bounds.quantile import Estimate
from advdim.models.backbones import BACKBONES
from advdim.workflows.study.settings import study_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES[1:] if blocks(p, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page):
    """They carry their own assertions."""
    code = "\n".join(blocks(page, "python"))
    assert "assert " in code
    exec(code, {})


def test_the_readme_examples_run(photos, command, tmp_path, monkeypatch, unchallenged):
    """On a model and a backbone that need no download."""
    import tiny  # noqa: F401

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(BACKBONES, "mobilenet", "tiny_backbone")
    Path("photos").symlink_to(photos)
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))
    network[2].load_state_dict({"weight": 10 * torch.eye(3).flip(0), "bias": torch.zeros(3)})
    advdim.export(network, "model.pt2", resolution=4)
    lines = [
        line for block in blocks(PAGES[0], "sh") for line in block.splitlines() if line.startswith("advdim")
    ]
    assert lines
    for line in lines:
        status, _, error = command(*shlex.split(line, comments=True)[1:])
        assert status == 0, f"{line}: {error}"
    exec(*blocks(PAGES[0], "python"), names := {})
    assert names["result"].success.all()


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        (Estimate(-0.5, -0.9, -0.1), "confirmed"),
        (Estimate(0.5, 0.1, 0.9), "contradicted"),
        (Estimate(-0.5, -0.9, 0.1), "too few photos to tell"),
        (Estimate(-0.5, -0.9, -0.1, loose=True), "too few photos to tell"),
    ],
)
def test_the_reproduction_confirms_only_what_its_whole_interval_shows(ours, verdict):
    claims = runpy.run_path(str(ROOT / "reproduction/claims.py"))
    assert claims["Test"]("MSE90 falls", ours, most=0).verdict == verdict


def test_the_settings_example_is_valid(tmp_path):
    (tmp_path / "study.toml").write_text(*blocks(ROOT / "docs/study.md", "toml"))
    assert study_settings(tmp_path / "study.toml", {}).denoiser.depth == 17


def test_links_lead_somewhere():
    """The site's strict build checks those between its own pages, with their anchors."""
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md"):
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_theory_example_matches_the_linear_law(tmp_path, unchallenged):
    example = runpy.run_path(str(ROOT / "examples/subspace_theory.py"))
    gaps = example["main"](str(tmp_path / "figure.png"), count=20, draws=1)
    assert max(gap for (model, _), gap in gaps.items() if model == "Linear") <= 0.051
