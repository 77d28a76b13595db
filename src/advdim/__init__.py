"""How little an image must change to fool a classifier, and how that depends on dimension."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from advdim import bounds as bounds
    from advdim.analysis.localization import localize as localize
    from advdim.attacks.accuracy import robust_accuracy as robust_accuracy
    from advdim.attacks.api import attack as attack
    from advdim.attacks.constraints import subspaces as subspaces
    from advdim.loading import load_images as load_images
    from advdim.models.loading import load_model as load_model
    from advdim.smoothing.api import certify as certify
    from advdim.workflows.harden.api import harden as harden

__version__ = "0.3.0"  # here and not in the metadata, which a checkout has none of

# Names load on first use, so that `advdim --help` and `advdim.bounds` never wait for PyTorch.
_MODULES = {"bounds": "bounds", "subspaces": "attacks.constraints.subspaces"}
_NAMES = {
    "attack": "attacks.api",
    "robust_accuracy": "attacks.accuracy",
    "RobustAccuracy": "attacks.accuracy",
    "certify": "smoothing.api",
    "Certificates": "smoothing.api",
    "tune_step": "attacks.api",
    "AttackResult": "attacks.result",
    "PGD": "attacks.algorithms.pgd",
    "SimBA": "attacks.algorithms.simba",
    "Square": "attacks.algorithms.square",
    "HopSkipJump": "attacks.algorithms.hopskipjump",
    "InputError": "errors",
    "load_images": "loading",
    "load_model": "models.loading",
    "from_jax": "models.loaders.jax",
    "defend": "models.defenses",
    "localize": "analysis.localization",
    "separation": "analysis.separation",
    "measure": "workflows.measure.command",
    "harden": "workflows.harden.api",
    "run_harden": "workflows.harden.command",
    "run_study": "workflows.study.command",
    "run_demo": "workflows.study.command",
    "run_subspace": "workflows.subspace.command",
    "run_localize": "workflows.localize.command",
    "rerun": "workflows.rerun",
    "build_report": "workflows.report",
    "plan_study": "workflows.study.command",
    "export_dataset": "workflows.dataset",
    "export": "workflows.export",
    "open_run": "report.build",
}
__all__ = [*_MODULES, *_NAMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"advdim.{_MODULES[name]}")
    if name in _NAMES:
        return getattr(import_module(f"advdim.{_NAMES[name]}"), name)
    raise AttributeError(f"module 'advdim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
