"""`vllm serve` on the real model, as a user starts it, on a machine with no compiler."""

import asyncio
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
import torch
import transformers

from tilewright import runtime
from tilewright.cli import DEFAULT_MODEL

TEXT = (
    "A kernel is a small program that does one job on many numbers. Its speed depends less on "
    "arithmetic than on how the numbers travel from memory, so its author studies caches first. "
) * 6


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # vLLM reads the CPU's layout from lscpu. Nothing else is on the path.
    (folder / "lscpu").symlink_to(subprocess.check_output(["which", "lscpu"], text=True).strip())
    hidden = ("CC", "CXX", "LD_PRELOAD", "VLLM_ENABLE_V1_MULTIPROCESSING")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment |= {"PATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    options = "--dtype float32 --kv-cache-memory-bytes 600M --max-num-batched-tokens 256"
    command = [Path(sys.executable).with_name("vllm"), "serve", DEFAULT_MODEL, *options.split()]
    log = folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=environment,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 600
        while "startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{port}/v1", log=log, process=psutil.Process(process.pid)
        )
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def exact_logprobs():
    """Those of each position from `start` on, given the ones before it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)

    @torch.no_grad()
    def compute(ids, start):
        logits = model(torch.tensor([ids[:-1]]), logits_to_keep=len(ids) - start).logits
        return logits[0].log_softmax(-1)

    return compute


def with_client(server, job):
    async def run():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="-", max_retries=0) as client:
            return await job(client)

    return asyncio.run(run())


def complete(client, prompt, count, **options):
    extra = {"ignore_eos": True, "return_tokens_as_token_ids": True}
    return client.completions.create(
        model=DEFAULT_MODEL, prompt=prompt, max_tokens=count, extra_body=extra, **options
    )


def ids_of(choice):
    return [int(token.removeprefix("token_id:")) for token in choice.logprobs.tokens]


def test_one_line_says_that_it_is_on(server):
    (line,) = (line for line in server.log.read_text().splitlines() if "Tilewright" in line)
    assert f"is on, at {runtime.active_isa()};" in line
    assert "fused decoder layers" in line


def test_chat_gives_real_text(server):
    turn = [{"role": "user", "content": "What is the capital of France?"}]
    settings = {"model": DEFAULT_MODEL, "messages": turn, "temperature": 0, "max_tokens": 12}
    answer = with_client(server, lambda client: client.chat.completions.create(**settings))
    assert "Paris" in answer.choices[0].message.content


def test_logprobs_agree_with_transformers(server, tokenizer, exact_logprobs):
    prompt = tokenizer(TEXT * 2).input_ids[:300]  # More than one step's worth.
    settings = {"echo": True, "logprobs": 0, "seed": 3, "top_p": 0.9}
    (choice,) = with_client(server, lambda client: complete(client, prompt, 20, **settings)).choices
    ids = ids_of(choice)
    assert ids[:300] == prompt
    expected = exact_logprobs(ids, 1).gather(1, torch.tensor(ids[1:]).unsqueeze(1))[:, 0]
    reported = torch.tensor(choice.logprobs.token_logprobs[1:])
    torch.testing.assert_close(reported, expected, atol=1e-3, rtol=0)


def test_32_clients_of_which_some_hang_up(server, tokenizer, exact_logprobs):
    text, rng = tokenizer(TEXT).input_ids, random.Random(0)
    prompts = [text[rng.choice([0, index]) :][: rng.choice([1, 7, 30, 150])] for index in range(32)]

    async def ask(client, index):
        await asyncio.sleep(index * 0.05)
        hangs_up = index % 4 == 3
        count = 2000 if hangs_up else 1 + index * 5 % 23
        stream = await complete(
            client, prompts[index], count, temperature=0, logprobs=0, stream=True
        )
        ids, logprobs = [], []
        async with stream:
            async for chunk in stream:
                ids += ids_of(chunk.choices[0])
                logprobs += chunk.choices[0].logprobs.token_logprobs
                if hangs_up and len(ids) > index // 4:
                    break
        assert hangs_up or len(ids) == count
        return ids, logprobs

    answers = with_client(
        server, lambda client: asyncio.gather(*(ask(client, i) for i in range(32)))
    )
    for prompt, (ids, logprobs) in zip(prompts, answers, strict=True):
        exact = exact_logprobs(prompt + ids, len(prompt))
        chosen = exact.gather(1, torch.tensor(ids).unsqueeze(1))[:, 0]
        torch.testing.assert_close(chosen, exact.amax(1), atol=1e-3, rtol=0)
        torch.testing.assert_close(torch.tensor(logprobs), chosen, atol=1e-3, rtol=0)


def test_memory_stays_flat_over_1000_requests(server):
    rng = random.Random(0)

    async def serve(client, count):
        async def ask_in_turn():
            for _ in range(count // 25):
                prompt = rng.choices(range(100, 9000), k=rng.randint(1, 6))
                answer = await complete(client, prompt, 2, top_p=0.9, logprobs=1)
                assert answer.usage.completion_tokens == 2

        await asyncio.gather(*(ask_in_turn() for _ in range(25)))

    def resident_mib_after(count):
        with_client(server, lambda client: serve(client, count))
        processes = [server.process, *server.process.children(recursive=True)]
        return sum(each.memory_info().rss for each in processes) / 2**20

    warm = resident_mib_after(200)
    assert resident_mib_after(1000) - warm < 32
