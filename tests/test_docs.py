import re
import runpy
from pathlib import Path

import pytest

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


def test_the_settings_example_is_valid(tmp_path):
    (tmp_path / "study.toml").write_text(*blocks(ROOT / "docs/study.md", "toml"))
    assert study_settings(tmp_path / "study.toml", {}).denoiser.depth == 17


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_theory_example_matches_the_linear_law(tmp_path, unchallenged):
    example = runpy.run_path(str(ROOT / "examples/subspace_theory.py"))
    gaps = example["main"](str(tmp_path / "figure.png"), count=20, draws=1)
    assert max(gap for (model, _), gap in gaps.items() if model == "Linear") <= 0.051
