"""Reproduce both papers on ten classes of Food-101, and write docs/reproduction.md.

    python reproduction/run.py data                # downloads Food-101 (5 GB) into data/
    python reproduction/run.py data --whole-grid   # every backbone and regime up to 400 px, for a GPU

It can be stopped at any time, and the same command goes on. The page covers the parts that have finished.
"""

import argparse
from pathlib import Path

import figures
import first_paper
import second_paper
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from parts import CLASSES, PARTS, PER_CLASS, Reproduction

from advdim import progress

HERE = Path(__file__).resolve().parent


def write_page(plan: Reproduction, docs: Path) -> None:
    runs = plan.finished()
    rows, aimed = first_paper.grid(runs), first_paper.aimed(runs)
    templates = Environment(
        loader=FileSystemLoader(HERE), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    page = templates.get_template("page.md").render(
        runs=runs,
        rows=rows,
        aimed=aimed,
        first=first_paper,
        second=second_paper,
        untargeted=first_paper.untargeted_claims(rows),
        targeted=first_paper.targeted_claims(aimed),
        localization=first_paper.localization_claims(runs, rows),
        subspaces=second_paper.claims(runs.get("subspaces")),
        figures=figures.save_all(rows, aimed, runs.get("subspaces"), docs / "figures"),
        about=runs["regimes"].summary,
    )
    (docs / "reproduction.md").write_text(page, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path, help="where Food-101 is, or is to go")
    parser.add_argument(
        "--as-it-is", action="store_true", help="IMAGES holds the chosen photos, in class folders"
    )
    parser.add_argument("--whole-grid", action="store_true")
    parser.add_argument(
        "--parts", nargs="*", choices=PARTS, default=list(PARTS), help="none writes only the page"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/reproduction"))
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs")
    options = parser.parse_args()
    food = {"preset": "food30", "download": True, "classes": CLASSES, "per_class": PER_CLASS}
    plan = Reproduction(options.images, options.out, {} if options.as_it_is else food, options.whole_grid)
    with progress.shown():
        for part in options.parts:
            PARTS[part](plan)
    if "regimes" not in plan.finished():
        raise SystemExit("The page needs the part regimes.")
    write_page(plan, options.docs)


if __name__ == "__main__":
    main()
