from advdim.cli import options as o
from advdim.cli.output import run_workflow


def demo(
    out: o.Out = None,
    device: o.Device = None,
    seed: o.Seed = None,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Run a small study on synthetic images."""
    run_workflow("run_demo", locals())
