"""Compares two vLLM servers by `vllm bench serve`, in interleaved rounds.

    python tools/bench_vllm.py --ours "vllm serve" --peer "OTHER_ENV/bin/vllm serve" [--llama-1b]

Run it in the environment that has Tilewright. The commands may carry options, or start with `env`.
"""

import argparse
import asyncio
import contextlib
import io
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import psutil
import transformers
from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tilewright.cli import DEFAULT_MODEL

_OPTIONS = ["--kv-cache-memory-bytes", "1G", "--max-model-len", "4096", "--host", "127.0.0.1"]

# The figure, then: concurrent requests, requests, tokens in and tokens out.
_CASES = {
    "output tokens/s, 1 request": ("output_throughput", 1, 1, 16, 64),
    "output tokens/s, 16 requests": ("output_throughput", 16, 16, 16, 64),
    "ms to first token, 2048 in": ("median_ttft_ms", 1, 1, 2048, 1),
}


def _llama_1b(folder: Path) -> list[str]:
    """Llama 3.2 1B's shape, with random weights."""
    transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ).save_pretrained(folder)
    return [str(folder), "--load-format", "dummy"]


@contextlib.contextmanager
def _server(command: list[str], log: Path) -> Iterator[tuple[int, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with log.open("w") as output:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=output, stderr=output)
    try:
        while "startup complete" not in log.read_text(errors="replace"):
            if process.poll() is not None:
                raise SystemExit(log.read_text(errors="replace"))
            time.sleep(1)
        yield port, psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


def _measure(model: str, port: int, case: str, seed: int) -> float:
    figure, concurrency, requests, tokens_in, tokens_out = _CASES[case]
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    options = (
        f"--port {port} --seed {seed} --dataset-name random --ignore-eos --disable-tqdm "
        f"--temperature 0 --max-concurrency {concurrency} --num-prompts {requests} "
        f"--random-input-len {tokens_in} --random-output-len {tokens_out}"
    )
    with contextlib.redirect_stdout(io.StringIO()):
        result = asyncio.run(
            serve.main_async(parser.parse_args(["--model", model, *options.split()]))
        )
    if result["completed"] != requests:
        raise SystemExit(f"only {result['completed']} of {requests} requests succeeded")
    return float(result[figure])


def _peak_gib(server: psutil.Process) -> float:
    """The sum of each process's highest resident size."""
    statuses = (Path(f"/proc/{each.pid}/status") for each in (server, *server.children(True)))
    return sum(int(each.read_text().split("VmHWM:")[1].split()[0]) for each in statuses) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", required=True, type=shlex.split)
    parser.add_argument("--peer", required=True, type=shlex.split)
    parser.add_argument("--llama-1b", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = _llama_1b(folder / "model") if options.llama_1b else [DEFAULT_MODEL]
        servers = [
            stack.enter_context(_server([*command, *model, *_OPTIONS], folder / f"{name}.log"))
            for name, command in (("ours", options.ours), ("peer", options.peer))
        ]
        for port, _ in servers:
            _measure(model[0], port, next(iter(_CASES)), seed=0)  # Warms up.
        for index, case in enumerate(_CASES):
            # A new seed for each round, or the prefix cache would answer.
            seeds = range(1 + index * options.rounds, 1 + (index + 1) * options.rounds)
            rounds = [
                [_measure(model[0], port, case, seed) for port, _ in servers] for seed in seeds
            ]
            ours, peer = (median(each) for each in zip(*rounds, strict=True))
            ratio = median(a / b for a, b in rounds)
            print(f"{case}: ours {ours:.1f}, peer {peer:.1f}, ratio {ratio:.2f}", flush=True)
        ours, peer = (_peak_gib(process) for _, process in servers)
        print(f"peak GiB: ours {ours:.2f}, peer {peer:.2f}")


if __name__ == "__main__":
    main()
