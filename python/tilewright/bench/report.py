"""Shows and saves results."""

import json
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table

from tilewright.bench.measure import Result


def _duration(seconds: float) -> str:
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.3g} {unit}"


def table(results: list[Result], machine: dict[str, str]) -> Table:
    title = ", ".join(f"{key}: {value}" for key, value in machine.items())
    view = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("case", "ours", "best peer", "ratio", "of ceiling", "scratch", "notes"):
        view.add_column(heading, justify="right" if heading in ("ours", "ratio") else "left")
    for result in results:
        (_, seconds), *other_ways = result.seconds.items()
        peer = result.best_peer
        notes = [f"{way} {_duration(time)}" for way, time in other_ways]
        notes += [f"{ratio:.3g}x {name}" for name, ratio in result.ratios.items() if name != peer]
        view.add_row(
            result.name,
            _duration(seconds),
            f"{_duration(result.peer_seconds[peer])} {peer}" if peer else "none",
            f"{result.ratios[peer]:.2f}x" if peer else "",
            f"{result.ceiling_share:.0%} {result.ceiling}" if result.ceiling else "",
            "" if result.scratch_bytes is None else f"{result.scratch_bytes / 2**20:.1f} MiB",
            ", ".join(notes + ([result.remark] if result.remark else [])),
        )
    return view


def save_json(path: Path, results: list[Result], machine: dict[str, str]) -> None:
    document = {"machine": machine, "results": [asdict(result) for result in results]}
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def save_plot(path: Path, results: list[Result], machine: dict[str, str]) -> None:
    from matplotlib.figure import Figure

    ratios = {each.name: each.ratios[each.best_peer] for each in results if each.best_peer}
    figure = Figure(figsize=(9, 1.2 + 0.22 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colors)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=2, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("times as fast as the best peer")
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    figure.suptitle(", ".join(f"{key}: {value}" for key, value in machine.items()), fontsize=9)
    figure.savefig(path, dpi=110)
