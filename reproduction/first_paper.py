"""The first paper's claims and tables, beside those of the parts that have run."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import published
from claims import Claim, Test, from_columns, markdown, number, plain, shown
from parts import BOXED
from scipy import stats

from advdim import bounds
from advdim.analysis import curves, targeted
from advdim.analysis.bootstrap import Resampling, estimate
from advdim.analysis.comparison import paired_ratios, paired_rows
from advdim.analysis.loose import is_loose
from advdim.analysis.scaling import scaling_table
from advdim.analysis.seeds import change_over_seeds
from advdim.bounds.quantile import RATE, Estimate
from advdim.report import explanation, localization
from advdim.runs.run import Run

type Runs = dict[str, Run]
MODEST = 6.48  # the largest T / U in the paper's Table VI, which it calls limited


def grid(runs: Runs) -> pd.DataFrame:
    """The untargeted rows of every network."""
    rows = pd.concat(runs[part].samples for part in ("regimes", "large", "backbones") if part in runs)
    return rows.drop_duplicates([*curves.NETWORK, "file"]).reset_index(drop=True)


def aimed(runs: Runs) -> pd.DataFrame:
    """The rows of the most robust networks, with their targets."""
    parts = {int(name.partition("-")[2]): run for name, run in runs.items() if name.startswith("targets-")}
    rows = [run.samples[run.samples["resolution"] == r] for r, run in sorted(parts.items())]
    return pd.concat(rows, ignore_index=True) if rows else pd.DataFrame()


def _ends(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Those at the lowest resolution, and at the highest."""
    by_resolution = [own for _, own in rows.groupby("resolution")]
    return by_resolution[0], by_resolution[-1]


def _span(rows: pd.DataFrame) -> str:
    return f"{rows['resolution'].min()} to {rows['resolution'].max()} px"


def _series(rows: pd.DataFrame) -> Iterator[tuple[str, tuple[float, ...], pd.DataFrame]]:
    for (model, regime), own in rows.groupby(["model", "regime"], sort=False):
        yield f"{model}, {regime}, {_span(own)}", published.MSE90[model, regime], own


def _of(draws: np.ndarray, rows: pd.DataFrame) -> Estimate:
    return replace(estimate(draws), loose=is_loose(rows))


def _paper_exponent(values: tuple[float, ...], rows: pd.DataFrame) -> float:
    resolutions = rows["resolution"].unique()
    return np.polyfit(2 * np.log(resolutions), np.log([published.at(values, r) for r in resolutions]), 1)[0]


def untargeted_claims(rows: pd.DataFrame) -> list[Claim]:
    resampling, falls, shifts, accuracies = Resampling(rows["file"]), [], [], []
    for name, values, own in _series(rows):
        for exponent in scaling_table(own).to_dict("records"):
            falls.append(Test(name, from_columns(exponent, "exponent"), _paper_exponent(values, own), most=0))
        lowest, highest = _ends(own)
        before, after = (resampling.quantile(curves.correct(part), 0.5) for part in (lowest, highest))
        shifts.append(Test(name, _of(after / before, own), most=1))
        pairs = paired_rows(*(part.assign(photo=part["file"], resolution=0) for part in (lowest, highest)))
        accuracies.append(Test(name, change_over_seeds(pairs, "right"), least=0))

    strongest = []
    for (model, resolution), own in rows.groupby(["model", "resolution"], sort=False):
        mse90 = {regime: targeted.resampled_u(resampling, part) for regime, part in own.groupby("regime")}
        if (best := mse90.pop("adversarial", None)) is None:
            continue
        for regime, draws in mse90.items():
            top, other = (
                published.at(published.MSE90[model, r], resolution) for r in ("adversarial", regime)
            )
            ratio = _of(best / draws, own[own["regime"].isin(["adversarial", regime])])
            strongest.append(Test(f"{model}, {resolution} px, over {regime}", ratio, top / other, least=1))
    return [
        Claim("MSE90 falls as resolution grows", "The exponent. The claim is that it lies under 0.", falls),
        Claim(
            "So does the MSE at other success rates",
            "The median MSE at the highest resolution, over that at the lowest. The claim is under 1.",
            shifts,
        ),
        Claim(
            "Clean accuracy rises with resolution",
            "The change in the share of photos classified correctly. The claim is above 0.",
            accuracies,
        ),
        Claim(
            "Adversarial training is the strongest defense",
            "Its MSE90 over that of each other regime. The claim is above 1.",
            strongest,
        ),
    ]


def targeted_claims(rows: pd.DataFrame) -> list[Claim]:
    modest, changes = [], {"t": [], "gap": [], "ratio": []}
    for row in targeted.overhead_table(rows).to_dict("records") if len(rows) else ():
        paper = _paper_overhead(row["case"], row["resolution"])["ratio"]
        modest.append(
            Test(f"{row['resolution']} px, {row['case']} case", from_columns(row, "ratio"), paper, 1, MODEST)
        )
    for case in published.TARGETED if len(rows) and rows["resolution"].nunique() > 1 else ():
        resampling, ends = Resampling(rows["file"]), _ends(rows)
        before, after = (
            _overhead(targeted.resampled_u(resampling, end), targeted.resampled_t(resampling, case, end))
            for end in ends
        )
        then, now = (_paper_overhead(case, end["resolution"].iloc[0]) for end in ends)
        for name, tests in changes.items():
            ours = _of(after[name] / before[name], rows)
            tests.append(Test(f"{case} case, {_span(rows)}", ours, now[name] / then[name], most=1))
    change = "at the highest resolution, over that at the lowest. The claim is under 1."
    return [
        Claim(
            "Choosing the target costs more, but not much more",
            f"T / U. We read the claim as between 1 and {MODEST}, the paper's own largest value.",
            modest,
        ),
        Claim("Targeted attacks also get easier with resolution", f"T {change}", changes["t"]),
        Claim("The gap T - U shrinks with resolution", f"T - U {change}", changes["gap"]),
        Claim("The ratio T / U shrinks with resolution", f"T / U {change}", changes["ratio"]),
    ]


def _overhead[T: (float, np.ndarray)](u: T, t: T) -> dict[str, T]:
    return {"u": u, "t": t, "gap": t - u, "ratio": t / u}


def _paper_overhead(case: str, resolution: int) -> dict[str, float]:
    return _overhead(
        published.at(published.UNTARGETED, resolution), published.at(published.TARGETED[case], resolution)
    )


def _over_classes(values: pd.Series) -> Estimate:
    """Their mean, with Student's interval."""
    return Estimate(values.mean(), *stats.ttest_1samp(values, 0).confidence_interval())


def localization_claims(runs: Runs, rows: pd.DataFrame) -> list[Claim]:
    rises, relative, vacuous = [], [], []
    if "ellipsoid" in runs:
        table = localization.estimates(runs["ellipsoid"].tables["localization"]).query("kind == 'class'")
        rates, leads = (
            table.pivot(index="label", columns="resolution", values=v) for v in ("rate", "relative")
        )
        low, high, paper = rates.columns[0], rates.columns[-1], published.RATES
        lead = {r: paper["classes"][r] - paper["whole"][r] for r in (low, high)}
        rises = [
            Test(f"λ at {low} px", _over_classes(rates[low]), paper["classes"][low], least=0),
            Test(
                f"Its rise to {high} px",
                _over_classes(rates[high] - rates[low]),
                paper["classes"][high] - paper["classes"][low],
                least=0,
            ),
        ]
        relative = [
            Test(f"The lead at {high} px", _over_classes(leads[high]), lead[high], least=0),
            Test(
                f"Its rise from {low} px",
                _over_classes(leads[high] - leads[low]),
                lead[high] - lead[low],
                least=0,
            ),
        ]
        for resolution, own in curves.network_table(rows).groupby("resolution"):
            if resolution in rates:
                needed = float(bounds.localized_mse(RATE, own["dimension"].iloc[0], rates[resolution].min()))
                top = own.loc[own["mse90"].idxmax()]
                times = Estimate(*(needed / top[column] for column in ("mse90", "mse90_high", "mse90_low")))
                vacuous.append(Test(f"{resolution} px", times, least=1))
    return [
        Claim(
            "Classes are localized, and more so at higher resolution",
            "The mean λ of the classes, with an interval over classes. The claim is above 0.",
            rises,
        ),
        Claim(
            "A class is more localized than the whole set, and increasingly so",
            "The classes' λ less the whole set's. The claim is above 0. Ours is by the ellipsoid, so a "
            "contradiction may say only that the claim depends on the paper's estimator.",
            relative,
        ),
        Claim(
            "The concentration bound says nothing at these MSEs",
            "The MSE at which the bound could first force 90%, over the largest MSE90 measured. "
            "The claim is above 1.",
            vacuous,
        ),
    ]


def mse90_table(rows: pd.DataFrame) -> str:
    records = []
    for row in curves.network_table(rows).sort_values(["model", "regime", "resolution"]).to_dict("records"):
        paper = published.at(published.MSE90[row["model"], row["regime"]], row["resolution"])
        records.append(
            {
                "Network": f"{row['model']}, {row['regime']}",
                "px": row["resolution"],
                "Right": f"{row['attacked']} of {row['images']}",
                "The paper": number(paper),
                "Ours": shown(from_columns(row, "mse90")),
                "Ours over the paper's": number(row["mse90"] / paper),
                "Our L2 radius": number(row["radius90"]),
            }
        )
    return markdown(pd.DataFrame(records))


def overhead_table(rows: pd.DataFrame) -> str:
    records = []
    for row in targeted.overhead_table(rows).to_dict("records"):
        paper = _paper_overhead(row["case"], row["resolution"])
        record = {
            "Our network": f"{row['model']}, {row['regime']}",
            "px": row["resolution"],
            "Case": row["case"],
        }
        for heading, name in (("U", "u"), ("T", "t")):
            record |= {
                f"The paper's {heading}": number(paper[name]),
                f"Our {heading}": shown(from_columns(row, name)),
            }
        records.append(record)
    return markdown(pd.DataFrame(records))


def rate_table(runs: Runs) -> str:
    def line(name: str, estimator: str, values: dict[int, float]) -> dict[str, str]:
        return {"Set": name, "Estimator": estimator} | {f"{r} px": number(v) for r, v in values.items()}

    table = localization.estimates(runs["ellipsoid"].tables["localization"])
    lines = []
    for name, kind, key in (("Mean of the classes", "class", "classes"), ("Whole set", "whole", "whole")):
        ours = table[table["kind"] == kind].groupby("resolution")["rate"].mean()
        lines += [
            line(name, "The paper's box", published.RATES[key]),
            line("", "Our ellipsoid", ours.to_dict()),
        ]
    if "box" in runs:
        box = (
            localization.estimates(runs["box"].tables["localization"])
            .query("kind == 'class'")
            .set_index("resolution")
        )
        lines += [
            line(BOXED.capitalize(), "The paper's box", published.RATES[BOXED]),
            line("", "Our box", box["rate"].to_dict()),
            line("", "Share of new photos in our box", box["coverage"].to_dict()),
            line("Uniform noise, whose true λ is 0", "Our box", box["noise_rate"].to_dict()),
        ]
    return markdown(pd.DataFrame(lines))


def pgd_table(runs: Runs, rows: pd.DataFrame) -> str:
    both = curves.correct(rows).merge(
        runs["pgd"].samples, on=[*curves.NETWORK, "file"], suffixes=("", "_pgd")
    )
    records = []
    for network, own in curves.networks(both):
        row = paired_ratios(own, "mse", "mse_pgd")
        records.append(
            {
                "Network": f"{network['model']}, {network['regime']}",
                "px": network["resolution"],
                "Our MSE90": number(row["first"]),
                "PGD's": number(row["second"]),
                "PGD's over ours": shown(from_columns(row, "ratio")),
                "On a typical photo": shown(from_columns(row, "typical")),
            }
        )
    return markdown(pd.DataFrame(records))


def seed_table(run: Run) -> str:
    records = [
        {
            "px": resolution,
            "Each seed's MSE90": ", ".join(
                number(curves.network_table(one)["mse90"].iloc[0]) for _, one in own.groupby("seed")
            ),
            "Over all seeds": shown(from_columns(curves.network_table(own).to_dict("records")[0], "mse90")),
        }
        for resolution, own in run.samples.groupby("resolution")
    ]
    (exponent,) = scaling_table(run.samples).to_dict("records")
    words = f"Over all seeds, the exponent is {shown(from_columns(exponent, 'exponent'))}."
    return f"{markdown(pd.DataFrame(records))}\n\n{words}"


def control_table(run: Run) -> str:
    records = [
        {
            "Control": row["title"],
            "Exponent": shown(from_columns(row, "exponent"), plain),
            "Less the measured one": ""
            if row["control"] == "standard" or math.isnan(row["difference"])
            else shown(from_columns(row, "difference"), plain),
        }
        for row in explanation.exponent_table(explanation.series_of(run)).to_dict("records")
    ]
    return markdown(pd.DataFrame(records))
