"""What the challenge gains over the first search, and what it costs, on a targeted job.

    python benchmarks/challenge.py NETWORK PHOTOS [COUNT]

NETWORK is a study's checkpoint. Passes carry over to any device, so no time is given.
"""

import sys
from unittest import mock

from workloads import Workload, geometric_mean

import advdim
from advdim.attacks.strategy import challenge


def main(network: str, photos: str, count: str = "100") -> None:
    resolution = advdim.load_model(network).resolution
    assert isinstance(resolution, int)
    work = Workload.load(network, photos, resolution, int(count), targeted=True)
    with mock.patch.object(challenge, "TACTICS", []):
        searched, first = work.ours()[0], float(work.result.steps.float().mean())
    challenged, whole = work.ours()[0], float(work.result.steps.float().mean())
    print(f"The first search takes {first:.0f} passes for an image, and with the challenge {whole:.0f}.")
    print(f"That lowers the geometric-mean distance by {1 - geometric_mean(challenged / searched):.1%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
