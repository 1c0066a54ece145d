"""The plots of a run: two headlines, every contender of every workload, and scaling curves."""

import itertools
from pathlib import Path
from typing import Literal, TypeAlias

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks import headline, results
from benchmarks.contenders import REFERENCE
from benchmarks.record import Entry, Result
from benchmarks.results import Saved
from benchmarks.table import TINY, number

_COLOURS = {"ours": "#0b6fb8", "peer": "#d9822b", "ceiling": "#8a8f98", REFERENCE: "#c3dcef"}
_Measure: TypeAlias = Literal["seconds", "peak_bytes"]
_MEASURES: dict[_Measure, tuple[str, float]] = {
    "seconds": ("ms", 1e3),
    "peak_bytes": ("peak MiB", 2.0**-20),
}


def _bars(axes: Axes, values: list[float], colours: str | list[str], labels: list[str]) -> None:
    bars = axes.barh(range(len(values)), values, color=colours, height=0.7)
    axes.bar_label(bars, labels, padding=3)
    axes.set(xlim=(0, 1.25 * max(values) or 1), ylim=(len(values) - 0.5, -0.5), xticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(left=False)


def _gains(gains: list[headline.Gain], peer: str) -> Figure | None:
    if not gains:
        return None
    figure = Figure((7.6, 0.9 + 0.25 * len(gains)), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    ratios = [gain.speed_up for gain in gains]
    shares = [gain.peak_bytes / gain.peers_peak_bytes for gain in gains]
    times = [f"{number(ratio)}\N{MULTIPLICATION SIGN}" for ratio in ratios]
    _bars(speed, ratios, _COLOURS["ours"], times)
    _bars(memory, shares, _COLOURS["ours"], [f"{share:.0%}" for share in shares])
    speed.set_yticks(range(len(gains)), [gain.label for gain in gains])
    speed.set_title(f"Speed-up over {peer}", loc="left", weight="bold", size=10)
    memory.set_title("Share of its peak memory", loc="left", weight="bold", size=10)
    return figure


def steps(saved: Saved) -> Figure | None:
    return _gains(headline.of_steps(saved), "the unpatched model")


def ops(saved: Saved) -> Figure | None:
    return _gains(headline.of_ops(saved), "eager PyTorch")


def _bar_label(entry: Entry, key: _Measure) -> str:
    unit, scale = _MEASURES[key]
    if key in entry:
        return f"{number(scale * entry[key])} {unit.split()[-1]}"
    return "missing" if "missing" in entry else ""


def workloads(saved: Saved) -> Figure | None:
    records = [record for record in results.races(saved) if results.timed(record)]
    if not records:
        return None
    heights = [len(record["contenders"]) for record in records]
    figure = Figure((9, 0.4 + sum(0.17 * n + 0.36 for n in heights)), layout="constrained")
    grid = figure.subplots(len(records), 2, sharey="row", height_ratios=heights, squeeze=False)
    for record, pair in zip(records, grid, strict=True):
        entries = record["contenders"].values()
        for axes, (key, (_, scale)) in zip(pair, _MEASURES.items(), strict=True):
            values = [scale * entry.get(key, 0) for entry in entries]
            labels = [_bar_label(entry, key) for entry in entries]
            # The reference's bar is pale, and cut off where it would dwarf the others.
            named = dict(zip(record["contenders"], values, strict=True))
            end = 1.05 * max(value for name, value in named.items() if name != REFERENCE)
            colours = [
                _COLOURS[name if name == REFERENCE else entry["kind"]]
                for name, entry in record["contenders"].items()
            ]
            _bars(axes, [min(value, end) for value in values], colours, labels)
        pair[0].set_yticks(range(len(entries)), list(record["contenders"]))
        title = ": ".join(filter(None, [record["title"], record.get("shape")]))
        pair[0].set_title(title, loc="left", weight="bold", size=9)
    return figure


def _curve(axes: Axes, axis: str, records: list[Result], key: _Measure) -> None:
    unit, scale = _MEASURES[key]
    for name in dict.fromkeys(name for record in records for name in results.timed(record)):
        found = [(each["sizes"][axis], each["contenders"].get(name, {})) for each in records]
        if points := [(size, scale * entry[key]) for size, entry in found if key in entry]:
            kind = records[0]["contenders"][name]["kind"]
            style = "o-" if name in ("fastctc", "eager") else "s--"
            axes.loglog(*zip(*points, strict=True), style, c=_COLOURS[kind], ms=3, label=name)
    sizes = [record["sizes"][axis] for record in records]
    axes.set_xticks(sizes, map(number, sizes))
    axes.set_xticks([], minor=True)
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel=axis, ylabel=unit)


def scaling(saved: Saved) -> Figure | None:
    curves = results.curves(saved)
    if not curves:
        return None
    names = list(dict.fromkeys(workload for workload, _ in curves))
    figure = Figure((13, 0.3 + 2.1 * len(names)), layout="constrained")
    panels = figure.subfigures(len(names), 1, squeeze=False)[:, 0]
    for name, panel in zip(names, panels, strict=True):
        own = {axis: records for (workload, axis), records in curves.items() if workload == name}
        grid = panel.subplots(1, 2 * len(own))
        for axes, (key, axis) in zip(grid, itertools.product(_MEASURES, own), strict=True):
            _curve(axes, axis, own[axis], key)
        lines = grid[0].get_lines()
        panel.legend(handles=lines, loc="upper right", ncols=len(lines), frameon=False, fontsize=8)
        usual = next(iter(own.values()))[0]["shape"]
        panel.suptitle(f"{name}, from {usual}", x=0.005, ha="left", weight="bold", size=10)
    return figure


def write(folder: Path, saved: Saved) -> None:
    facts = saved["machine"]
    threads = "" if "host" in facts else f", {facts['threads']} threads"
    caption = f"Forward and backward on {facts['device']}{threads}, torch {facts['torch']}"
    with rc_context({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        for draw in (steps, ops, workloads, scaling):
            if figure := draw(saved):
                figure.supxlabel(TINY if saved["tiny"] else caption, size=8, color="#555555")
                figure.savefig(
                    folder / f"{draw.__name__}.png", dpi=120 if draw in (steps, ops) else 90
                )
