"""Every bound at one dimension and one MSE, as the command line shows them."""

import math
from typing import Any

from advdim.bounds import concentration as c
from advdim.bounds.subspace import blog_alpha, viable_alpha


def overview(
    dimension: int,
    mse: float,
    *,
    rate: float | None,
    min_volume: float,
    probability: float,
    k: int | None,
    delta: float,
) -> dict[str, Any]:
    """Without a `rate` the classes are taken to be uniform on the cube, the most favorable case."""
    density = dimension * (rate or 0.0)

    def stated(bound: c.Bound) -> dict[str, Any]:
        z = float(bound.log_miss)
        return {
            "probability": "vacuous" if bound.vacuous else float(bound.probability),
            "z": z if math.isfinite(z) else None,
        }

    untargeted = {form: stated(c.shafahi(mse, dimension, density, form=form)) for form in c.TAILS}
    radius = math.sqrt(dimension * mse)
    result = {
        "dimension": dimension,
        "mse": mse,
        "radius": radius,
        "rate": rate,
        "log_concentration": {
            form: float(c.cube_concentration(radius, form=form, log=True)) for form in c.TAILS
        },
        "untargeted": untargeted,
        "untargeted_mse_needed": {
            form: float(c.shafahi_mse(probability, dimension, density, form=form)) for form in c.TAILS
        },
        "targeted": stated(c.targeted(mse, dimension, density)),
        "targeted_mse": {
            form: float(c.targeted_mse(mse, dimension, min_volume, form=form)) for form in c.FORMS
        },
        "targeted_mse_needed": {
            form: float(c.targeted_mse_for(probability, dimension, min_volume, density, form=form))
            for form in c.FORMS
        },
        "pal_rate": float(c.pal_rate(mse)),
    }
    if k is not None:
        result["viable_alpha"] = {
            "exact": float(viable_alpha(k, dimension, delta)),
            "published": float(blog_alpha(k, dimension, delta)),
        }
    return result
