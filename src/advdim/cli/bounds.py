from typing import Annotated, Any

from typer import Option

from advdim.cli import options as o
from advdim.cli.output import print_json, print_table
from advdim.errors import InputError


def bounds(
    resolutions: Annotated[
        str | None,
        Option(
            "--resolutions", "--resolution", metavar="64,128", help="Of RGB images. Default: 64,128,256,400."
        ),
    ] = None,
    dimension: Annotated[
        float | None, Option(metavar="N", help="The dimension itself, in place of resolutions.")
    ] = None,
    mse: Annotated[float, Option(help="The attacker's budget.")] = 1e-4,
    rate: Annotated[
        float | None,
        Option(
            metavar="LAMBDA", help="The classes' localization rate (eq. 12). Without it they fill the cube."
        ),
    ] = None,
    min_volume: Annotated[float, Option(help="Of a decision region, for Theorem 1.")] = 0.1,
    probability: Annotated[float, Option(help="For the inverses: the MSE needed to reach it.")] = 0.9,
    k: Annotated[
        int | None, Option("--k", help="Also show the alignment of a random subspace of this size.")
    ] = None,
    delta: Annotated[float, Option(help="The chance that this alignment is not reached.")] = 0.05,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Evaluate the concentration bounds."""
    from advdim.bounds.arguments import within
    from advdim.bounds.overview import overview

    if dimension is not None and resolutions:
        raise InputError("Give --resolutions or --dimension, not both.")
    sides = [side.strip() for side in (resolutions or "64,128,256,400").split(",")]
    if not all(side.isdecimal() for side in sides):
        raise InputError(f"Expected resolutions such as 64,128, got {resolutions!r}.")
    dimensions = [3 * int(side) ** 2 for side in sides] if dimension is None else [dimension]
    results = [
        overview(int(n), mse, rate=rate, min_volume=min_volume, probability=probability, k=k, delta=delta)
        for n in within("dimension", dimensions, 1, 1e15)
    ]
    if json:
        print_json(results)
        return
    columns = [_lines(result, probability) for result in results]
    print_table(
        [
            ["", *(f"n = {r['dimension']:,}" for r in results)],
            *([name, *(c[name] for c in columns)] for name in columns[0]),
        ]
    )
    print(f"At an MSE of {mse:g}. A bound is 1 - exp(z), and is vacuous unless z is negative.")
    if rate is not None:
        print(
            "A volume only bounds the density from below: these are the most that the bounds could give, "
            "not guarantees."
        )


def _lines(result: dict[str, Any], probability: float) -> dict[str, str]:
    def chance(bound: dict[str, Any]) -> str:
        if bound["probability"] != "vacuous":
            return f"{bound['probability']:.6g}"
        return "vacuous" if bound["z"] is None else f"vacuous (z = {bound['z']:.4g})"

    def each(title: str, key: str) -> dict[str, str]:
        return {f"{title}, {form}": f"{value:.4g}" for form, value in result.get(key, {}).items()}

    return (
        {"L2 radius": f"{result['radius']:.4g}"}
        | each("ln concentration", "log_concentration")
        | {f"P(fooled), {form}": chance(bound) for form, bound in result["untargeted"].items()}
        | each(f"MSE for P = {probability:g}", "untargeted_mse_needed")
        | {"P(reach a target)": chance(result["targeted"])}
        | each("  within MSE", "targeted_mse")
        | each(f"Targeted MSE for P = {probability:g}", "targeted_mse_needed")
        | {"Rate needed for robustness (Pal)": f"{result['pal_rate']:.4g}"}
        | each("Viable alpha", "viable_alpha")
    )
