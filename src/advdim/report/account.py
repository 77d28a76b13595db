"""The sections that let a reader judge the figures: the data and the method."""

from functools import partial
from typing import Any

import pandas as pd

from advdim.report.blocks import Block, Plot, Section, Table
from advdim.report.formats import fixed, network_title, text
from advdim.report.pictures import ladder_figure
from advdim.runs.run import Run

ATTACKS = {
    "auto": "advdim's minimum-norm search, which gives each image the steps that it needs",
    "pgd": "the early-stopped PGD of Malekzadeh Goradel et al. (2026): unit-gradient steps on "
    "cross-entropy, at most 5,000",
    "simba": "SimBA, which sees scores only",
    "square": "Square, which sees scores only",
    "hopskipjump": "HopSkipJump, which sees labels only",
}


def plain_table(name: str, caption: str, records: list[dict[str, Any]], *, folded: bool = False) -> Table:
    table = pd.DataFrame(records)
    return Table(name, caption, table, {column.capitalize(): text(column) for column in table}, folded)


def failures(run: Run) -> list[Section]:
    records = [{"job": job, "reason": reason} for job, reason in run.summary.get("failures", {}).items()]
    caption = "These jobs failed, and their results are missing below. The same command retries them."
    return [Section("Failed jobs", [plain_table("failures", caption, records)])] if records else []


def _preprocessing(about: dict[str, Any], settings: dict[str, Any]) -> str:
    if "preprocessing" not in about:  # the ladder
        shape = (
            "resized whole" if settings["fit"] == "squash" else "cropped to its central square and resized"
        )
        kernel = "bicubically" if settings["method"] == "pca-box" else "bilinearly"
        bits = about["levels"].bit_length()
        return f"Each original was {shape}, {kernel} with antialiasing, and rounded to {bits} bits."
    oblong = [f"{r} px stands for {h}x{w}" for r, (h, w) in about["sizes"].items() if h != w]
    return f"Preprocessing: {about['preprocessing']}" + f" {', '.join(oblong)} (height x width)." * bool(
        oblong
    )


def data(run: Run) -> Section:
    about, settings = run.summary["data"], run.summary["settings"]
    source = (
        "synthetic images, rendered by advdim"
        if settings.get("synthetic")
        else f"images from {about['source']}"
    )
    words = f"{about['images']:,} {source}" + (f", split {about['split']}" if about.get("split") else "")
    words += "."
    if not about["labelled"] and "networks" in run.summary:
        words += " They have no labels, so the model's own predictions were attacked."
    for resolution, count in about.get("upsampled", {}).items():
        words += f" {count} were smaller than {resolution} px and were enlarged." * bool(count)
    blocks: list[Block] = [words, _preprocessing(about, settings)]
    blocks += [" ".join(about["notes"])] if about.get("notes") else []
    if "counts" in about:
        side = about["short_side"]
        records = [
            {"class": name} | counts | {"total": sum(counts.values())}
            for name, counts in about["counts"].items()
        ]
        caption = (
            f"{len(records)} classes, with one split for all resolutions. The originals' short side runs "
            f"from {side['least']} to {side['most']} px."
        )
        blocks.append(plain_table("dataset", caption, records, folded=len(records) > 12))
    if "ladder" in run.tables:
        blocks.append(
            Plot(
                "ladder", "The same photos at each resolution.", partial(ladder_figure, run.tables["ladder"])
            )
        )
    if mapping := about.get("class_mapping"):
        records = [
            {"label": label, "output": index, "class": about["classes"][index]}
            for label, index in mapping.items()
        ]
        blocks.append(
            plain_table(
                "classes", f"Labels were mapped to outputs by {about['mapping_rule']}.", records, folded=True
            )
        )
    if skipped := about["skipped"]:
        records = [{"file": name, "reason": reason} for name, reason in skipped.items()]
        blocks.append(
            plain_table("left_out", f"{len(records)} files were left out.", records, folded=len(records) > 10)
        )
    if conflicts := about["conflicts"]:
        caption = (
            f"{len(conflicts)} sets of identical photos carry conflicting labels. Copies never straddle two "
            "splits. A model can be right on only one label of each set."
        )
        blocks.append(plain_table("conflicts", caption, [{"files": ", ".join(names)} for names in conflicts]))
    return Section("Data", blocks)


def _training(networks: list[dict[str, Any]], seed: int) -> Table:
    table = pd.DataFrame({"reach_mse": None, "seed": seed} | n | n["training"] for n in networks)
    shown = {
        "model": ("Model", text("model")),
        "regime": ("Regime", text("regime")),
        "resolution": ("px", text("resolution")),
        "seed": ("Seed", text("seed")),
        "epochs": ("Epochs", text("epochs")),
        "best_epoch": ("Kept", text("best_epoch")),
        "reach_mse": ("Reach, MSE", fixed("reach_mse", ".2e")),
        "seconds": ("Seconds", fixed("seconds", ".0f")),
        "checkpoint": ("Checkpoint", text("checkpoint")),
    }
    caption = (
        "Training: AdamW with a class-weighted loss, keeping the best epoch on validation images. "
        "Reach is the largest change that adversarial training made."
    )
    return Table("training", caption, table[list(shown)], dict(shown.values()), folded=True)


def method(run: Run) -> Section:
    summary, settings = run.summary, run.summary["settings"]
    networks = summary.get("networks", [])
    blocks: list[Block] = []
    if networks:
        blocks.append(
            f"The attack is {ATTACKS.get(settings['method'], 'one that the user supplied')}. Distortion is "
            "measured on pixels in [0,1], before any defense, resizing or normalization; MSE is the "
            "squared L2 distance over the dimension n. The interval of an MSE90 is a pair of order "
            "statistics, exact for any distribution."
        )
    if "jpeg" in (settings.get("defense"), *settings.get("regimes", ())):
        blocks.append(
            f"JPEG is the real codec at quality {settings['jpeg_quality']} with 4:2:0 chroma. Gradients "
            "pass through a smooth stand-in for its rounding."
        )
    if denoiser := summary.get("denoiser"):
        origin = "trained on the run's own images" if denoiser["trained_here"] else "with the given weights"
        blocks.append(
            f"The denoiser is a DnCNN of {denoiser['depth']} layers and {denoiser['width']} channels, "
            f"{origin}. On held-out images with noise of {denoiser['noise']:g}/255 it raises PSNR from "
            f"{denoiser['psnr_noisy']:.1f} to {denoiser['psnr_denoised']:.1f} dB, a gain of "
            f"{denoiser['gain']:.1f} dB."
        )
    if any(network["model"] == "clip" for network in networks):
        blocks.append(
            "CLIP resizes every image to 224 px with antialiasing, so its encoder's dimension never "
            "changes. Read its exponent apart from the others."
        )
    if steps := [f"{n['pgd_step']:g} ({network_title(n, settings)})" for n in networks if "pgd_step" in n]:
        blocks.append(
            f"PGD's untargeted step was tuned on other images than those reported: {'; '.join(steps)}."
        )
    if trained := [network for network in networks if "training" in network]:
        blocks.append(_training(trained, settings["seed"]))
    recorded = summary.get("record", {}).get("settings", {})
    resolved = {key: recorded.get(key, value) for key, value in settings.items()}
    facts = {key: value for key, value in resolved.items() if value is not None} | summary["versions"]
    facts |= {"ran on": summary["device"], "data fingerprint": summary["data"]["fingerprint"]}
    records = [{"setting": key, "value": str(value)} for key, value in facts.items()]
    return Section(
        "Method", [*blocks, plain_table("settings", "Settings and versions.", records, folded=True)]
    )
