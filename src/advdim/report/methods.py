"""A paragraph of methods that can be pasted into a paper, and the record behind it."""

from typing import Any

from advdim.report.account import plain_table
from advdim.report.blocks import Section
from advdim.report.formats import listing
from advdim.report.trade import how_trained
from advdim.runs import changes
from advdim.runs.run import Run
from advdim.settings.typed import NORM_NAMES, show_budget

ATTACKS = {
    "auto": "advdim's minimum-norm search",
    "pgd": "early-stopped PGD (Malekzadeh Goradel et al., 2026)",
    "simba": "SimBA (Guo et al., 2019)",
    "square": "Square Attack (Andriushchenko et al., 2020)",
    "hopskipjump": "HopSkipJump (Chen et al., 2020)",
}
FITS = {"squash": "resized whole", "crop": "cropped to their central square and resized"}
VOLUMES = {"conformal": "a conformal set", "pca-box": "a box along its principal components"}


def sections(run: Run) -> list[Section]:
    """None for a report on other runs, which runs nothing itself."""
    if "runs" in run.summary:
        return []
    found = [Section("For a paper", [paragraph(run)])]
    if "record" in run.summary:
        told = [" ".join(changes.sentences(run.summary["rerun"]))] if "rerun" in run.summary else []
        caption = "How this was run. settings.toml holds every setting, and advdim rerun repeats it."
        table = plain_table("record", caption, _facts(run.summary), folded=True)
        found.append(Section("Record", [*told, table]))
    return found


def _facts(summary: dict[str, Any]) -> list[dict[str, str]]:
    record = summary["record"]
    facts = {"command": record["command"], "started": record["date"], "device": summary["device"]}
    facts |= {f"version of {name}": version for name, version in summary["versions"].items()}
    facts["digest of the photos"] = record["photos"]
    facts |= {f"digest of the weights of {name}": digest for name, digest in record["weights"].items()}
    facts |= {f"digest of the file {name}": digest for name, digest in record["files"].items()}
    return [{"fact": fact, "value": value} for fact, value in facts.items()]


def paragraph(run: Run) -> str:
    summary = run.summary
    settings = summary["settings"] | summary.get("record", {}).get("settings", {})
    tell = {
        "measure": (_models, _defenses, _attack, _certificates, _intervals),
        "study": (_ladder, _training, _defenses, _attack, _intervals),
        "harden": (_hardening, _intervals),
        "subspace": (_models, _subspaces, _attack),
        "localize": (_ladder, _volumes),
    }
    parts = (*tell[summary["kind"]], _software)
    return " ".join(sentence for part in parts for sentence in part(run, settings))


def _sizes(data: dict[str, Any]) -> str:
    sizes = data["sizes"].values() if "sizes" in data else [(r, r) for r in data.get("resolutions", [])]
    return f" at {listing(f'{height}x{width}' for height, width in sizes)} px" if sizes else ""


def _models(run: Run, settings: dict[str, Any]) -> list[str]:
    told = []
    for name, part in run.by_model().items():
        data, weights = part.summary["data"], part.summary["settings"]["weights"]
        model = f"{name} with the weights {weights}" if weights and weights not in name else name
        split = f"the {data['split']} split of " if data["split"] not in (None, "all") else ""
        told.append(
            f"We attacked {model} on {_images(data['images'])} from {split}{data['source']}{_sizes(data)}."
        )
    if run.summary["kind"] == "subspace" or not run.summary["data"]["labelled"]:
        told.append("An attack succeeded if it changed the model's own prediction.")
    return told


def _ladder(run: Run, settings: dict[str, Any]) -> list[str]:
    data = run.summary["data"]
    source = "synthetic images" if settings.get("synthetic") else f"images from {data['source']}"
    classes = f" in {len(data['classes'])} classes" if len(data["classes"]) > 1 else ""
    told = [f"We used {data['images']:,} {source}{classes}, {FITS[settings['fit']]},{_sizes(data)}."]
    if counts := data.get("counts"):
        train, validation, test = (
            sum(c[split] for c in counts.values()) for split in ("train", "validation", "test")
        )
        told.append(
            f"All resolutions shared one split: {train:,} for training, {validation:,} for validation and "
            f"{test:,} for testing."
        )
    return told


def _training(run: Run, settings: dict[str, Any]) -> list[str]:
    networks = run.summary["networks"]
    if not networks:
        return ["No network was measured, because its jobs failed."]
    epochs: dict[str, set[int]] = {}
    for network in networks:
        epochs.setdefault(network["regime"], set()).add(network["training"]["epochs"])
    backbones = listing(dict.fromkeys(network["model"] for network in networks))
    rate = (
        f" (base learning rate {settings['learning_rate']:g}, scaled for each kind of layer)"
        if settings["learning_rate"]
        else ""
    )
    seeds = f", with each of {settings['seeds']} seeds" if settings.get("seeds", 1) > 1 else ""
    told = [
        f"We trained {backbones} at each resolution{seeds}, with AdamW{rate} and a class-weighted loss, "
        "and chose the epoch on the validation images."
    ]
    for regime, counts in epochs.items():
        length = f"{min(counts)} to {max(counts)} epochs" if len(counts) > 1 else _epochs(min(counts))
        if regime == "standard":
            told.append(f"Standard training ran for {length}.")
        else:
            told.append(f"The regime {regime} went on from the standard network for {length}.")
    if "adversarial" in epochs:
        recipe, reach = (settings["adversarial"].get(key) for key in ("recipe", "reach"))
        limit = f", up to an MSE of {reach:.2g}" if reach else ""
        source = "Malekzadeh Goradel et al. (2026)" if recipe == "paper" else "advdim's fast recipe"
        told.append(f"Adversarial training followed {source}{limit}.")
    if "samples" in run.tables:
        told.append(f"We attacked each network on {_images(run.samples['file'].nunique(), 'test ')}.")
    return told


def _images(count: int, kind: str = "") -> str:
    return f"{count:,} {kind}image" if count == 1 else f"{count:,} {kind}images"


def _epochs(count: int) -> str:
    return "1 epoch" if count == 1 else f"{count} epochs"


def _hardening(run: Run, settings: dict[str, Any]) -> list[str]:
    summary = run.summary
    data, notes = summary["data"], summary["training"]
    told = [
        f"We fine-tuned {settings['model']} on {summary['split']['train']:,} images from "
        f"{data['source']}{_sizes(data)}, {how_trained(summary)}."
    ]
    if "best_epoch" in notes or settings.get("max_drop") is not None:
        told.append(f"The model was chosen on {notes['validated']:,} validation images.")
    if (rows := run.tables.get("samples", run.tables.get("certificates"))) is not None:
        told.append(f"We judged it before and after on {_images(rows['file'].nunique(), 'held-out ')}.")
    return told + (_certificates if "smoothing" in summary else _attack)(run, settings)


def _defenses(run: Run, settings: dict[str, Any]) -> list[str]:
    told = []
    if "jpeg" in (settings.get("defense"), *settings.get("regimes", ())):
        told.append(
            f"The JPEG defense compressed at quality {settings['jpeg_quality']}, and was attacked with the "
            "model."
        )
    if denoiser := run.summary.get("denoiser"):
        told.append(
            f"The denoiser was a DnCNN of {denoiser['depth']} layers and {denoiser['width']} channels, and "
            "was attacked with the model."
        )
    return told


def _subspaces(run: Run, settings: dict[str, Any]) -> list[str]:
    if "samples" not in run.tables or not len(inside := run.samples.query("family != 'full'")):
        return []
    sizes = listing(str(k) for k in sorted(inside["k"].unique()))
    return [
        "Beside the whole space, changes were confined to subspaces "
        f"({listing(inside['family'].unique())}) of {sizes} dimensions."
    ]


def _attack(run: Run, settings: dict[str, Any]) -> list[str]:
    method = settings["method"]
    attack = ATTACKS.get(method, "an attack of our own")
    if method == "auto":
        attack += f" at {settings['effort']} effort"
    elif method == "pgd" and settings["step"]:
        step = "tuned on other images" if settings["step"] == "tune" else f"of {settings['step']:g}"
        attack += f" with a step {step}"
    elif settings["queries"]:
        attack += f" with up to {settings['queries']:,} queries"
    box = ", which were allowed to leave that range" if settings.get("unbounded") else ""
    told = [
        f"For each image we sought the smallest {NORM_NAMES[settings['norm']]} change that fools the "
        f"model, using {attack}.",
        f"Changes were measured on pixels scaled to [0,1]{box}. Each is an upper bound on the smallest.",
    ]
    if targets := run.summary.get("targets"):
        told.append(
            f"Targeted attacks aimed at {len(targets)} of the {len(run.summary['data']['classes'])} classes."
        )
    if run.summary["kind"] == "measure" and settings.get("eps"):
        budgets = listing(show_budget(eps, settings["norm"]) for eps in settings["eps"])
        told.append(f"Robust accuracy was evaluated at {budgets}.")
    if any(str(column).endswith("_default") for column in run.tables.get("samples", ())):
        told.append("We also ran advdim's default attack, and took the smaller change of the two.")
    if "samples" in run.tables and run.samples.filter(like="loose").any(axis=None):
        told.append(
            "Figures marked as loose come from an attack that had not converged or had no usable "
            "gradient, and may overstate robustness."
        )
    return told


def _certificates(run: Run, settings: dict[str, Any]) -> list[str]:
    if not (smoothing := run.summary.get("smoothing")):
        return []
    return [
        "L2 certificates come from randomized smoothing (Cohen et al., 2019) with sigma "
        f"{smoothing['sigma']:g} "
        f"and {smoothing['draws']:,} draws, and each fails with a probability of at most "
        f"{smoothing['alpha']:g}."
    ]


def _intervals(run: Run, settings: dict[str, Any]) -> list[str]:
    if settings.get("seeds", 1) > 1:
        return ["Intervals are at 95%, and cover the choice of test images and the variation between seeds."]
    trained = " but not the noise of training" if run.summary["kind"] != "measure" else ""
    return [f"Intervals are at 95%, and cover the choice of test images{trained}."]


def _volumes(run: Run, settings: dict[str, Any]) -> list[str]:
    coverage = f" with a coverage of {settings['coverage']:g}" if settings["method"] == "conformal" else ""
    group = "each class" if run.summary["data"]["labelled"] else "the data"
    return [f"We estimated the volume that {group} occupies by {VOLUMES[settings['method']]}{coverage}."]


def _software(run: Run, settings: dict[str, Any]) -> list[str]:
    versions = run.summary["versions"]
    return [
        f"We used advdim {versions['advdim']} with PyTorch {versions['torch']} and the seed "
        f"{settings['seed']}, "
        f"on {run.summary['device']}."
    ]
