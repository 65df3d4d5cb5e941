import argparse
import sys

import torch

from benchmarks.findings.cases import SPLITS, cases
from benchmarks.findings.scoring import describe, report, run

parser = argparse.ArgumentParser(
    prog="python -m benchmarks.findings",
    description="Train healthy and faulty networks, and score nbmonitor's findings.",
)
parser.add_argument(
    "split", nargs="?", choices=SPLITS, default="held-out", help="tune on calibration only"
)
parser.add_argument("--only", default="", help="run the cases whose name contains this")
parser.add_argument("--no-pretrained", action="store_true", help="download nothing")
arguments = parser.parse_args()

torch.set_num_threads(1)
chosen = [
    case
    for case in cases(arguments.split)
    if arguments.only in case.name
    and not (arguments.no_pretrained and case.recipe.body == "pretrained")
]
outcomes = []
for number, case in enumerate(chosen, 1):
    outcomes.append(run(case))
    print(f"{number}/{len(chosen)} {describe(outcomes[-1])}", file=sys.stderr, flush=True)
print(report(outcomes))
