"""The `tilewright` command. Each subcommand imports what it needs, so that `--help` is quick."""

import io
import math
import os
import sys
import time
from enum import StrEnum
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(
    help="LLM inference kernels for CPUs and Hopper GPUs.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

_UsageError: Any = typer.BadParameter.__base__  # typer does not export it.

Threads = Annotated[
    int | None, typer.Option(min=1, max=1024, help="CPU threads. By default, one for each core.")
]


class DType(StrEnum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


class Weights(StrEnum):
    int8 = "int8"
    fp8 = "fp8"
    int4 = "int4"


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


DeviceOption = Annotated[Device, typer.Option(help="cuda is the first visible GPU.")]


def _check_device(device: Device) -> None:
    import torch

    from tilewright import runtime

    if device is Device.cuda:
        if obstacle := runtime.cuda_obstacle():
            raise ValueError(f"cannot use --device cuda: {obstacle}")
        if not torch.cuda.is_available():
            raise ValueError("cannot use --device cuda: this PyTorch cannot reach the GPU")


def _require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise ValueError(f"this needs {package}: install Tilewright with its [{extra}] extra")


def _use_threads(threads: int | None) -> None:
    import torch

    if threads is not None:
        torch.set_num_threads(threads)


@app.command()
def generate(
    prompt: str,
    model: Annotated[
        str, typer.Option(metavar="NAME_OR_FOLDER", help="A Hugging Face model, or a local folder.")
    ] = DEFAULT_MODEL,
    max_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, max=2**30, help="0 is off.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1)] = 1.0,
    min_p: Annotated[float, typer.Option(min=0, max=1)] = 0.0,
    repetition_penalty: Annotated[float, typer.Option(min=0.01, help="1 is off.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if any.")] = True,
    dtype: Annotated[DType, typer.Option(help="auto is the checkpoint's.")] = DType.auto,
    weights: Annotated[
        Weights | None, typer.Option(help="Quantise the linear layers while loading.")
    ] = None,
    device: DeviceOption = Device.cpu,
    threads: Threads = None,
) -> None:
    """Stream a model's answer to PROMPT."""
    _require("transformers", "transformers")
    if not temperature and (top_k or top_p < 1 or min_p):
        raise ValueError("--top-k, --top-p and --min-p need a --temperature above 0")
    if not all(map(math.isfinite, (temperature, top_p, min_p, repetition_penalty))):
        raise ValueError("--temperature, --top-p, --min-p and --repetition-penalty must be finite")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError(f"the prompt is not valid {sys.getfilesystemencoding()} text") from None
    import torch
    from transformers import TextStreamer

    from tilewright import runtime
    from tilewright.integrations.transformers import generation, loading

    _use_threads(threads)
    _check_device(device)
    on_cpu = f"{runtime.active_isa()}, threads: {runtime.thread_count()}"
    back_end = on_cpu if device is Device.cpu else torch.cuda.get_device_name()
    sampling = generation.Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed)
    loaded, tokenizer = loading.load(
        model, dtype.value, device.value, weights.value if weights else None
    )
    tokens = generation.encode(tokenizer, prompt, chat)

    printer = TextStreamer(tokenizer, skip_special_tokens=True)
    times = [time.perf_counter()]
    for token in generation.stream(loaded, tokens, max_tokens, sampling):
        times.append(time.perf_counter())
        printer.put(torch.tensor([token]))
    printer.end()

    parts = [f"{len(tokens)} prompt tokens at {len(tokens) / (times[1] - times[0]):.0f} tokens/s"]
    if len(times) > 2:
        rate = (len(times) - 2) / (times[-1] - times[1])
        parts.append(f"{len(times) - 1} new tokens at {rate:.1f} tokens/s")
    print(f"[{', '.join(parts)}; {back_end}]", file=sys.stderr)


@app.command()
def info() -> None:
    """Show the CPU level, threads and devices, and why a faster path is off."""
    import torch

    from tilewright import runtime

    active = runtime.active_isa()
    cap = os.environ.get("TILEWRIGHT_ISA") or runtime.ISAS[-1]
    table = Table.grid(padding=(0, 2))
    table.add_row("tilewright", version("tilewright"))
    table.add_row("torch", torch.__version__)
    table.add_row("CPU level", active)
    # The emulated level that tests use is not ranked.
    for isa in runtime.ISAS[runtime.ISAS.index(active) + 1 :] if active in runtime.ISAS else ():
        capped = runtime.ISAS.index(isa) > runtime.ISAS.index(cap)
        choice = f"TILEWRIGHT_ISA is {cap}" if capped else f"slower than {active} on this CPU"
        table.add_row(f"  {isa}", f"off: {runtime.isa_obstacle(isa) or choice}")
    table.add_row("threads", f"{runtime.thread_count()}, shared with PyTorch")
    for index in range(torch.cuda.device_count()):
        table.add_row(f"cuda:{index}", torch.cuda.get_device_name(index))
    obstacle = runtime.cuda_obstacle()
    table.add_row("CUDA kernels", f"off: {obstacle}" if obstacle else "on")
    Console(markup=False, highlight=False).print(table)


@app.command()
def bench(
    families: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FAMILY]...",
            help="call, activation, norm, rotary, quantize, linear, quantized, experts, lora, "
            "attention, cache, sampling or model. By default, all.",
        ),
    ] = None,
    match: Annotated[str, typer.Option(help="Run only cases whose name contains this.")] = "",
    dtype: Annotated[DType, typer.Option(help="auto is bfloat16.")] = DType.auto,
    device: DeviceOption = Device.cpu,
    rounds: Annotated[int, typer.Option(min=1, help="Interleaved rounds for each case.")] = 9,
    compile_peers: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Add torch.compile as a peer.")
    ] = True,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Save every figure.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Save a chart.")] = None,
    threads: Threads = None,
) -> None:
    """Time the kernels beside the fastest installed peers and this machine's limits."""
    from tilewright.bench import peer_limits

    peer_limits.match_isa_cap()
    if plot is not None:
        _require("matplotlib", "bench")
    from tilewright.bench import main as harness

    _use_threads(threads)
    _check_device(device)
    name = "bfloat16" if dtype is DType.auto else dtype.value
    harness.run(families or [], match, name, device.value, rounds, compile_peers, json, plot)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model can write what a terminal cannot show.
        sys.stdout.reconfigure(errors="replace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except _UsageError as error:
        print(f"tilewright: {error.format_message()}", file=sys.stderr)
        sys.exit(error.exit_code)
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(f"tilewright: {str(error).partition(chr(10))[0]}")
