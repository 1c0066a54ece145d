"""Plots the manual's four training runs: `python -m benchmarks.learning RUNS IMAGE`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

PANELS = [
    ("speech", "metrics", "loss", "speech: training loss"),
    ("speech", "eval", "cer", "speech: character error rate"),
    ("text", "metrics", "loss", "text: training loss"),
    ("text", "eval", "loss", "text: held-out loss"),
]
STYLES: dict[str, dict[str, Any]] = {
    "fastctc": dict(color="tab:blue", linewidth=2),
    "torch": dict(color="tab:orange", ls=":"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder with {speech,text}-{fastctc,torch}")
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    figure = Figure(figsize=(11, 2.7), layout="constrained")
    for axes, (task, log, field, title) in zip(figure.subplots(1, 4), PANELS, strict=True):
        for ops, style in STYLES.items():
            with (args.runs / f"{task}-{ops}" / f"{log}.jsonl").open() as file:
                lines = [json.loads(line) for line in file]
            steps = [line["step"] for line in lines]
            values = [line[field] for line in lines]
            axes.plot(steps, values, label=f"--ops {ops}", **style)
        axes.set(title=title, xlabel="step")
    figure.axes[0].legend()
    figure.savefig(args.image, dpi=90)


if __name__ == "__main__":
    main()
