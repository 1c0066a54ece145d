"""`python -m benchmarks.alignment_picture CLIP` runs the example of docs/alignment.md on that file,
which is LJ Speech's LJ001-0008 at 16 kHz, and draws the page's picture."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray
    from torch import Tensor

DOCS = Path(__file__).parents[1] / "docs"


def examples() -> list[str]:
    """Those that need a model: the first, and the one for long recordings."""
    return re.findall(r"```py\n(.*?)```", (DOCS / "alignment.md").read_text(), re.DOTALL)


def run_example(clip: str | Path, code: str | None = None) -> dict[str, Any]:
    """The variables of the first example, or of other `code` in its place."""
    code = code or examples()[0]
    variables: dict[str, Any] = {}
    exec(code.replace('"clip.flac"', repr(str(clip))), variables)
    return variables


def draw(
    audio: "NDArray[float32]",
    rate: int,
    words: Sequence[str],
    labels: "Tensor",
    scores: "Tensor",
    fastctc: ModuleType,
    **_: object,
) -> None:
    from matplotlib.figure import Figure

    spans = fastctc.merge_tokens(labels[0], scores[0])
    text = "|".join(words) + "|"
    figure = Figure((7.6, 4.2), layout="constrained")
    wave, path = figure.subplots(2, sharex=True, height_ratios=(1, 3))
    wave.plot([i / rate for i in range(len(audio))], audio, c="#8a8f98", lw=0.4)
    for word in re.finditer(r"\w+", text):
        start = 0.02 * spans[word.start()].start
        end = 0.02 * spans[word.end() - 1].end
        for axes in (wave, path):
            axes.axvspan(start, end, color="#c3dcef", lw=0, zorder=0)
        wave.text((start + end) / 2, 1.1 * audio.max(), word[0], ha="center", va="bottom")
    starts = [0.02 * span.start for span in spans]
    path.step(starts, range(len(spans)), where="post", c="#8a8f98", lw=0.8, label="blanks")
    lengths = [0.02 * len(span) for span in spans]
    path.barh(range(len(spans)), lengths, left=starts, color="#0b6fb8", zorder=2, label="labels")
    path.set_yticks(range(len(text)), text, size=7)
    path.set(xlabel="seconds", xlim=(0, len(audio) / rate), ylim=(-1, len(text)))
    path.spines[["top", "right"]].set_visible(False)
    path.legend(loc="lower right", frameon=False)
    wave.axis("off")
    figure.savefig(DOCS / "results" / "alignment.png", dpi=110)


if __name__ == "__main__":
    draw(**run_example(sys.argv[1]))
