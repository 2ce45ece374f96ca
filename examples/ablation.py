"""Sweep the fusion, the stages or the modalities, and print a table of the results.

    python examples/ablation.py DATA fusion mage-bite mage bite cssa gaff add --model trimodal-b1
    python examples/ablation.py DATA stages 1 2 3 4 1,2,3,4 --model trimodal-b1
    python examples/ablation.py DATA modalities rgb thermal rgb,thermal

A sweep that was interrupted carries on when it is run again.
"""

import argparse
from pathlib import Path

import fusedet

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("knob", choices=["fusion", "stages", "modalities"])
parser.add_argument("values", nargs="+")
parser.add_argument("--model", default="cmee-n")
parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
for flag in ("--size", "--epochs", "--batch", "--max-steps"):
    parser.add_argument(flag, type=int)

if __name__ == "__main__":
    options = vars(parser.parse_args())
    data, out, knob, values = (options.pop(name) for name in ("data", "out", "knob", "values"))
    table = [f"| {knob} | parameters (M) | mAP | mAP50 |", "| --- | ---: | ---: | ---: |"]
    for value in values:
        run = out / f"{options['model']}-{knob}-{value}"
        result = fusedet.train(data, run, resume=True, **options, **{knob: value})
        parameters = sum(weight.numel() for weight in fusedet.load_model(run).parameters())
        table.append(f"| {value} | {parameters / 1e6:.2f} | {100 * result['mAP']:.2f} | {100 * result['mAP50']:.2f} |")
    print("", *table, sep="\n")
