"""`python -m benchmarks.lattice_picture FOLDER` draws the picture of docs/transducers.md, from the
folder of test data."""

import sys
from pathlib import Path

from devtools.cases.transducer import (
    as_mask,
    one_sample,
    parakeet_joiner,
    recording_work,
    run_joiner,
)

PICTURE = Path(__file__).parents[1] / "docs" / "results" / "lattice.png"
_SECONDS_PER_FRAME = 0.08


def draw(folder: Path) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    joiner, labels = one_sample(*parakeet_joiner(folder, "lower", as_tdt=True), sample=0)
    with recording_work() as work:
        run_joiner(joiner, **labels)
    time, states = shape = joiner[0].shape[1], joiner[1].shape[1]
    passes = as_mask(work.rounds, shape).int() + as_mask(work.backward, shape)

    names = ["only the bound", "all classes, in forward", "all classes, in both passes"]
    colours = ["#eceef1", "#8fc1e6", "#0b6fb8"]
    figure = Figure((7.6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        passes.T,
        ListedColormap(colours),
        origin="lower",
        aspect="auto",
        interpolation="none",
        extent=(0, time * _SECONDS_PER_FRAME, 0, states),
    )
    legend = [
        Patch(color=colour, label=f"{name}: {(passes == count).float().mean():.1%} of the cells")
        for count, (name, colour) in enumerate(zip(names, colours, strict=True))
    ]
    axes.legend(handles=legend, loc="upper left")
    axes.set(xlabel="seconds", ylabel="labels emitted")
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    draw(Path(sys.argv[1]))
