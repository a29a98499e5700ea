import codecs
import io
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from typing import NamedTuple

import pytest
import torch

import dequantized_models
import tiny_models
from tilewright import cli, runtime
from tilewright.integrations.transformers import generation


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tilewright", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        code, (out, err) = stopped.value.code, capsys.readouterr()
        if isinstance(code, str):  # Python prints it on the way out.
            return Result(1, out, f"{err}{code}\n")
        return Result(code or 0, out, err)

    return run


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("a modèl"), "llama")


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture
def generate(run, folder):
    def generate(*options, prompt="Hi"):
        return run("generate", prompt, "--model", folder, "--max-tokens", 20, *options)

    return generate


def stock_answer(text, family="llama", model=None, **options):
    tokenizer = tiny_models.tokenizer()
    ids = tokenizer(text, return_tensors="pt").input_ids
    answer = (model or tiny_models.model(family)).generate(ids, max_new_tokens=20, **options)
    return tokenizer.decode(answer[0, ids.shape[1] :], skip_special_tokens=True) + "\n"


def assert_fails(result, cause):
    assert result.status != 0
    assert result.out == ""
    assert re.fullmatch(f"tilewright: .*{cause}.*\n", result.err)


def with_settings(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


def rewrite(path, change):
    data = change(path.read_bytes())
    path.unlink() if data is None else path.write_bytes(data)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_generate_answers_as_stock_does(run, tmp_path, family):
    folder = tiny_models.save(tmp_path, family)
    result = run("generate", "Hi", "--model", folder, "--max-tokens", 20, "--threads", 1)
    assert (result.status, result.out) == (0, stock_answer("<s>Q: Hi\nA:", family))
    rates = r"9 prompt tokens at \d+ tokens/s, \d+ new tokens at [\d.]+ tokens/s"
    assert re.search(rf"\[{rates}; {runtime.active_isa()}, threads: 1\]\n$", result.err)


@pytest.mark.parametrize("prompt", ["Grüße, 東京 🙂", " two\nlines ", "{{ 1 + 1 }}"])
def test_prompts_arrive_intact(generate, prompt):
    assert generate(prompt=prompt).out == stock_answer(f"<s>Q: {prompt}\nA:")
    assert generate("--no-chat", prompt=prompt).out == stock_answer(prompt)


@pytest.mark.parametrize("kind", dequantized_models.KINDS)
def test_weights(generate, kind):
    expected = stock_answer("Hi", model=dequantized_models.model("llama", kind))
    assert generate("--no-chat", "--weights", kind).out == expected
    assert kind != "int4" or expected != stock_answer("Hi")


def test_repetition_penalty(generate):
    expected = stock_answer("abcabc", repetition_penalty=5.0)
    assert expected != stock_answer("abcabc")
    assert generate("--no-chat", "--repetition-penalty", 5, prompt="abcabc").out == expected


def test_seeds_and_filters(generate):
    greedy = generate().out
    first, again, other = (generate("--temperature", 1, "--seed", s).out for s in (1, 1, 2**63 - 1))
    assert first == again
    assert len({greedy, first, other}) == 3
    for only_the_best in (["--top-k", 1], ["--top-p", 0.001], ["--min-p", 1]):
        assert generate("--temperature", 1, *only_the_best).out == greedy


def test_words_appear_before_the_next_token_is_drawn(generate, monkeypatch, capsys):
    seen = []

    def stream(*_):
        yield from tiny_models.tokenizer().encode("één two ")
        seen.append(capsys.readouterr().out)

    monkeypatch.setattr(generation, "stream", stream)
    assert (generate().out, seen) == ("\n", ["één two "])


def test_stops_at_an_end_token_or_a_full_context(generate, folder):
    assert " 3 new tokens" in generate("--no-chat", prompt="x" * 125).err
    ids = tiny_models.tokenizer()("Hi", return_tensors="pt").input_ids
    second = int(tiny_models.model("llama").generate(ids, max_new_tokens=2)[0, -1])
    rewrite(folder / "generation_config.json", with_settings(eos_token_id=[2, second]))
    assert " 2 new tokens" in generate("--no-chat").err
    rewrite(folder / "generation_config.json", with_settings(eos_token_id=str(second)))
    assert_fails(generate(), "eos_token_id must be whole numbers")


def test_dtype(generate, monkeypatch):
    dtypes = []
    monkeypatch.setattr(generation, "stream", lambda model, *_: dtypes.append(model.dtype) or [5])
    generate(), generate("--dtype", "float16")
    assert dtypes == [torch.float32, torch.float16]


def test_an_ascii_terminal(generate, monkeypatch):
    expected = generate().out.encode("ascii", "replace")
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert generate().status == 0
    assert terminal.buffer.getvalue() == expected


@pytest.mark.parametrize(
    ("options", "prompt", "cause"),
    [
        (["--max-tokens", 0], "Hi", "--max-tokens"),
        (["--temperature", -1], "Hi", "--temperature"),
        (["--temperature", "nan"], "Hi", "--temperature"),
        (["--repetition-penalty", "inf"], "Hi", "--repetition-penalty"),
        (["--top-p", 0.9], "Hi", "need a --temperature"),
        (["--dtype", "int8"], "Hi", "--dtype.*bfloat16"),
        (["--temprature", 1], "Hi", "--temprature"),
        (["unquoted"], "Hi", "extra argument"),
        (["--no-chat"], "", "1 to 127 tokens long, got 0"),
        (["--no-chat"], "x" * 128, "1 to 127 tokens long, got 128"),
        ([], "caf\udce9", "prompt is not valid"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_options(generate, options, prompt, cause):
    assert_fails(generate(*options, prompt=prompt), cause)


def test_a_missing_folder(run, folder):
    assert_fails(run("generate", "Hi", "--model", folder / "absent"), "absent: .*no such folder")
    assert_fails(run("generate", "Hi", "--model", folder / "config.json"), "it is a file")


_DAMAGE = {
    "missing": lambda data: None,
    "cut": lambda data: data[: len(data) // 2],
    "BOM": lambda data: codecs.BOM_UTF8 + data,
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "trailing comma": lambda data: data.rstrip()[:-1] + b",}",
    "other model": with_settings(model_type="gemma2"),
    "more layers": with_settings(num_hidden_layers=3),
    "other width": with_settings(intermediate_size=64),
    "quoted number": with_settings(hidden_size="72"),
    "quantised": with_settings(quantization_config={"quant_method": "awq"}),
}


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("config.json", "missing", "no config.json"),
        ("config.json", "BOM", "/config.json: .*byte order mark"),
        ("config.json", "UTF-16", "/config.json: save it as UTF-8"),
        ("config.json", "trailing comma", r"/config.json: .*JSON.*line \d+"),
        ("config.json", "other model", "model type 'gemma2'"),
        ("config.json", "more layers", "lacks 9 weights"),
        ("config.json", "other width", r"down_proj.*\[72, 100\].*\[72, 64\]"),
        ("config.json", "quoted number", "hidden_size.*expected int"),
        ("config.json", "quantised", "quantised"),
        ("generation_config.json", "BOM", "generation_config.json: .*byte order mark"),
        ("generation_config.json", "cut", "generation_config.json: .*JSON"),
        ("chat_template.jinja", "BOM", "chat_template.jinja: .*byte order mark"),
        ("chat_template.jinja", "cut", "chat template failed"),
        ("tokenizer.json", "missing", "tokenizer"),
        ("tokenizer_config.json", "cut", "tokenizer_config.json: .*JSON"),
        ("model.safetensors", "missing", "model.safetensors"),
        ("model.safetensors", "cut", "the weights of"),
    ],
)
def test_a_broken_folder(generate, folder, file, damage, cause):
    rewrite(folder / file, _DAMAGE[damage])
    assert_fails(generate(), cause)


@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_a_folder_saved_without_its_tokenizer(run, tmp_path, family):
    tiny_models.model(family).save_pretrained(tmp_path)
    assert_fails(run("generate", "Hi", "--model", tmp_path), "tokenizer has no vocabulary")


def test_unused_weights_are_reported(generate, folder, caplog):
    rewrite(folder / "config.json", with_settings(num_hidden_layers=1))
    assert generate().status == 0
    assert "9 weights that its config.json leaves unused" in caplog.text


def test_windows_line_ends_change_nothing(generate, folder):
    expected = generate().out
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        rewrite(path, lambda data: data.replace(b"\n", b"\r\n"))
    assert generate().out == expected


def test_help(run):
    result = run()
    assert result.status == 0
    assert all(command in result.out for command in ("generate", "info", "bench"))
    assert_fails(run("generate"), "Missing argument")


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_info(run, cpu):
    torch.set_num_threads(3)
    result = run("info")
    assert result.status == 0
    assert {
        f"tilewright {version('tilewright')}",
        f"CPU level {runtime.active_isa()}",
        "threads 3, shared with PyTorch",
    } <= set(rows(result.out))
    assert ("CUDA kernels on" in rows(result.out)) == (runtime.cuda_obstacle() is None)


def in_a_new_process(isa):
    """The library reads the variable once."""
    command = [sys.executable, "-m", "tilewright", "info"]
    variables = os.environ | {"TILEWRIGHT_ISA": isa, "COLUMNS": "200"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


def test_info_says_why_a_level_is_off():
    shown = rows(in_a_new_process("avx2").out)
    assert "CPU level avx2" in shown
    for isa in runtime.ISAS[1:]:
        assert f"{isa} off: {runtime.isa_obstacle(isa) or 'TILEWRIGHT_ISA is avx2'}" in shown
    assert_fails(in_a_new_process("sse"), "TILEWRIGHT_ISA.*sse")


def test_bench(run, tmp_path):
    figures, chart, case = tmp_path / "out.json", tmp_path / "out.png", "rotary NeoX 1x40x128"
    quick = ["--match", case, "--no-compile", "--rounds", 1, "--dtype", "float16"]
    result = run("bench", "rotary", *quick, "--json", figures, "--plot", chart)
    assert result.status == 0
    assert case in result.out
    saved = json.loads(figures.read_text())
    assert [each["name"] for each in saved["results"]] == [case]
    assert saved["machine"]["dtype"] == "float16"
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gemm"], "linear.*got 'gemm'"),
        (["norm", "--match", "nothing"], "'nothing'"),
        (["norm", "--plot", "chart.txt"], ".png"),
        (["norm", "--plot", "absent/chart.png"], "folder does not exist"),
        (["norm", "--rounds", 0], "--rounds"),
    ],
)
def test_bad_bench_arguments_write_nothing(run, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert_fails(run("bench", *arguments, "--json", "out.json"), cause)
    assert not list(tmp_path.iterdir())
