"""On one model: a first call on one image, the thorough effort, other norms and 8-bit examples.

python benchmarks/variants.py MODEL IMAGES RESOLUTION COUNT [first,thorough,8bit,linf,l1,l0]
"""

import sys
from dataclasses import replace

import pandas as pd
import peers
from attacks import SEED, compared
from workloads import Workload


def main(model: str, images: str, px: str, count: str, which: str = "first,thorough,8bit,linf,l1,l0") -> None:
    many = Workload.load(model, images, int(px), int(count), seed=SEED)
    one = replace(many, images=many.images[:1], labels=many.labels[:1], goal=many.goal[:1])
    cases = {
        "first": (one, {}, {"DDN": peers.ddn(100), "FMN": peers.fmn(100), "ALMA": peers.alma(100)}),
        "thorough": (many, {"effort": "thorough"}, {"DDN": peers.ddn(1000), "FMN": peers.fmn(1000)}),
        "8bit": (many, {"quantize": True}, {"DDN": peers.ddn(100, levels=256)}),
    } | {norm: (many, {"norm": norm}, {"FMN": peers.fmn(100, norm)}) for norm in ("linf", "l1", "l0")}
    for case in which.split(","):
        work, settings, rivals = cases[case]
        results = {"advdim": work.ours(**settings)}
        results |= {name: work.theirs(peer, settings.get("norm", "l2")) for name, peer in rivals.items()}
        table = pd.DataFrame(compared(results, list(rivals)))
        print(f"\n{case}\n{table.to_string(index=False, float_format='{:.3f}'.format)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
