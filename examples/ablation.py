"""Sweep the fusion, the stages or the modalities, and print a table of the results.

    python examples/ablation.py DATA fusion mage-bite mage bite cssa gaff add --model trimodal-b1
    python examples/ablation.py DATA stages 1 2 3 4 1,2,3,4 --model trimodal-b1
    python examples/ablation.py DATA modalities rgb thermal rgb,thermal --seeds 0 1 2

With several seeds, a score is their mean ± sample standard deviation.
A sweep that was interrupted carries on when it is run again.
"""

import argparse
from pathlib import Path
from statistics import mean, stdev

import fusedet

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("knob", choices=["fusion", "stages", "modalities"])
parser.add_argument("values", nargs="+")
parser.add_argument("--model", default="cmee-n")
parser.add_argument("--seeds", type=int, nargs="+", default=[0])
parser.add_argument("--recipe", default="default")
parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
for flag in ("--size", "--epochs", "--batch", "--max-steps"):
    parser.add_argument(flag, type=int)


def summary(scores: list[float]) -> str:
    return f"{100 * mean(scores):.2f}" + (f" ± {100 * stdev(scores):.2f}" if len(scores) > 1 else "")


if __name__ == "__main__":
    options = vars(parser.parse_args())
    data, out, knob, values, seeds = (options.pop(name) for name in ("data", "out", "knob", "values", "seeds"))
    table = [f"| {knob} | parameters (M) | mAP | mAP50 |", "| --- | ---: | ---: | ---: |"]
    for value in values:
        name = f"{options['model']}-{knob}-{value}"
        runs = {seed: out / (f"{name}-seed-{seed}" if seed else name) for seed in seeds}
        rows = [
            fusedet.train(data, run, resume=True, seed=seed, **options, **{knob: value}) for seed, run in runs.items()
        ]
        parameters = sum(weight.numel() for weight in fusedet.load_model(runs[seeds[0]]).parameters())
        scores = " | ".join(summary([row[score] for row in rows]) for score in ("mAP", "mAP50"))
        table.append(f"| {value} | {parameters / 1e6:.2f} | {scores} |")
    print("", *table, sep="\n")
