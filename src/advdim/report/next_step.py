"""What to do next: advice that fits the result, with commands that can be pasted."""

import shlex
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from advdim.report.blocks import Note
from advdim.report.formats import rounded
from advdim.report.plain import Row, telling
from advdim.runs.folder import destination
from advdim.runs.run import WORKFLOWS, Run
from advdim.settings.typed import show_budget

TITLE = "What next?"
OF_THE_MODEL = ("weights", "classes", "mean", "std", "bgr", "transform", "fit", "label_column")
OF_THE_SAMPLE = ("split", "limit", "seed", "defense")  # which a later run must share with its baseline
ON_ACCURACY = {"accuracy", "class_accuracy", "baseline_accuracy", "baseline_class_accuracy", "above_chance"}
type Words = list[str]


def notes(run: Run, leaders: pd.DataFrame) -> list[Note]:
    """For the weakest of the `leaders`."""
    if not len(known := telling(leaders)):
        return []
    top = known.sort_values("size90").to_dict("records")[0]
    advise = _after_a_study if run.summary["kind"] == "study" else _after_measuring
    words, commands = advise(run, top)
    if _objects(run):  # no command can name an object
        lines = [_in_python(command, _objects(run)) for command in commands]
    else:
        lines = [shlex.join(["advdim", *command]) for command in commands]
    return [Note(TITLE, words + (":" if lines else "."), tuple(lines))]


def _objects(run: Run) -> set[str]:
    """The arguments that were Python objects."""
    return set(run.summary.get("record", {}).get("in_memory", ()))


def _in_python(command: Words, objects: set[str]) -> str:
    """The same call, in which each of the `objects` is a variable of its own name."""
    name, model, images, *rest = command
    arguments = [
        key if key in objects else repr(word) for key, word in (("model", model), ("images", images))
    ]
    arguments += ["labels"] if "labels" in objects else []
    for word, following in pairwise([*rest, "--"]):
        if word.startswith("--"):
            keyword = "resolutions" if word == "--resolution" else word[2:].replace("-", "_")
            value = True if following.startswith("--") else following
            arguments.append(f"{keyword}={keyword if keyword in objects else repr(value)}")
    return f"advdim.{WORKFLOWS[name]}({', '.join(arguments)})"


def _after_a_study(run: Run, top: Row) -> tuple[str, list[Words]]:
    settings, key = run.summary["settings"], ("model", "regime", "resolution")
    network = next(n for n in run.summary["networks"] if all(n[part] == top[part] for part in key))
    file = str(destination(run.folder) / network["checkpoint"])
    code = [name for name in (*settings["backbones"], *settings["regimes"]) if ".py" in name]
    own = [name for part in key[:2] for name in code if Path(name).name == top[part]]
    model, weights = (",".join(own), ["--weights", file]) if own else (file, [])
    given = [
        model,
        settings["images"],
        *weights,
        *_options(settings, ("label_column",)),
        *_budget(settings, top),
    ]
    words = "Measure the network at a budget, or train it against such changes"
    # Then the folder holds other classes too, or no name builds the network.
    if settings.get("preset") or settings.get("classes") or {"backbones", "regimes"} & _objects(run):
        return f"{words}: it is {file}", []
    return words, [["measure", *given], ["harden", *given]]


def _after_measuring(run: Run, top: Row) -> tuple[str, list[Words]]:
    own = run.by_model().get(top["model"], run).summary
    settings = own["settings"]
    failed = {c["name"] for c in run.summary.get("gate", {}).get("conditions", []) if not c["passed"]}
    hardened = "hardened" in top["regime"]
    if failed & ON_ACCURACY:
        cure = "Take a milder stage of its hardening, or harden the original with --max-drop"
        cure = cure if hardened else "See under Classes where it errs. Hardening would lower it further"
        return f"Its accuracy on unchanged photos is too low. {cure}", []

    given = [settings["model"], settings["images"], *_options(settings, OF_THE_MODEL)]
    size = _size(own["data"], top["resolution"])
    harden = ["harden", *given, "--resolution", size, *_budget(settings, top)]
    if top["loose"] and settings["method"] == "auto" and settings["effort"] != "thorough":
        again = ["measure", *given, *_alike(run, settings), "--effort", "thorough"]
        return "The figures are loose, so attack it harder before you rely on them", [again]
    if failed and hardened:
        return "It is hardened already: train it longer, or on more photos", []
    if failed:
        return "Train it against such changes", [harden]
    folder = destination(run.folder)
    hold = ["measure", *given, *_alike(run, settings), "--baseline", str(folder), "--out", f"{folder}-next"]
    keep = "To keep a later release from getting weaker, measure it in this model's place, against this run"
    if hardened or not run.summary["data"]["labelled"]:
        return keep, [hold]
    train = "If an attacker can reach the model's input, train it against such changes"
    return f"{train}. {keep}", [harden, hold]


def _options(settings: dict[str, Any], names: tuple[str, ...]) -> Words:
    """Those of `names` that are set, as they are typed."""
    words: Words = []
    for name in (name for name in names if settings.get(name)):
        value, flag = settings[name], f"--{name.replace('_', '-')}"
        listed = value if isinstance(value, list) else [value]
        words += [flag] if value is True else [flag, ",".join(map(str, listed))]
    return words


def _size(data: dict[str, Any], resolution: int) -> str:
    height, width = data.get("sizes", {}).get(str(resolution), (resolution, resolution))
    return str(resolution) if height == width else f"{height}x{width}"


def _budget(settings: dict[str, Any], top: Row) -> Words:
    norm = "linf" if settings["norm"] == "linf" else "l2"
    if settings["norm"] == norm and max(settings.get("eps") or [0]):
        eps = show_budget(max(settings["eps"]))
    else:  # near the change that now fools 90%: far larger budgets cost much accuracy
        eps = f"{rounded(top['size90'], 1)}/255" if norm == "linf" else rounded(top["radius90"], 1)
    return ["--eps", eps, "--norm", norm]


def _alike(run: Run, settings: dict[str, Any]) -> Words:
    """The options that give another run the same photos and the same threat model."""
    words = _options(settings, OF_THE_SAMPLE)
    if resolutions := settings["resolutions"]:
        words += ["--resolutions", ",".join(_size(run.summary["data"], r) for r in resolutions)]
    if budgets := settings.get("eps"):
        words += ["--eps", ",".join(map(show_budget, budgets))]
    if budgets or settings["norm"] != "l2":
        words += ["--norm", settings["norm"]]
    return words
