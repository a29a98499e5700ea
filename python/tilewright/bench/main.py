"""Picks the cases, runs them behind a progress bar, and reports."""

from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tilewright import runtime
from tilewright.bench import report
from tilewright.bench.case import Setup
from tilewright.bench.cases import FAMILIES
from tilewright.bench.measure import Result, measure

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _hardware(setup: Setup) -> dict[str, str]:
    if setup.on_gpu:
        return {"GPU": torch.cuda.get_device_name()}
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    return {
        "CPU": next(line for line in lines if line.startswith("model name")).partition(": ")[2],
        "level": runtime.active_isa(),
        "threads": str(runtime.thread_count()),
    }


def run(
    families: list[str],
    match: str,
    dtype: str,
    device: str,
    rounds: int,
    compile_peers: bool,
    json: Path | None,
    plot: Path | None,
) -> None:
    for family in families:
        if family not in FAMILIES:
            raise ValueError(f"a family must be one of {', '.join(FAMILIES)}, got {family!r}")
    for path in (json, plot):
        if path is not None and not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: its folder does not exist")
    if plot is not None and plot.suffix not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}, got {plot}")

    setup = Setup(getattr(torch, dtype), device, compile_peers)
    builders = {
        name: build
        for family in families or FAMILIES
        for name, build in FAMILIES[family](setup).items()
        if match in name
    }
    if not builders:
        raise ValueError(f"no case's name contains {match!r}")

    results: list[Result] = []
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    errors = Console(stderr=True)
    # Refreshed by hand: a drawing thread would disturb the timings.
    with Progress(*columns, console=errors, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(builders))
        for name, build in builders.items():
            progress.update(task, description=name, completed=len(results), refresh=True)
            torch.manual_seed(0)
            with torch.no_grad():
                with torch.device(device):
                    case = build()
                results.append(measure(name, case, setup, rounds))
            del case

    machine = _hardware(setup) | {"dtype": dtype, "torch": torch.__version__}
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(report.table(results, machine))
    if json is not None:
        report.save_json(json, results, machine)
    if plot is not None:
        report.save_plot(plot, results, machine)
