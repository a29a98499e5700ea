"""Loads a model, or says in one line what is wrong with it."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from tilewright.integrations.matrices import Weights
from tilewright.integrations.transformers import _mxfp4, check_config, convert

_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load(
    name: str, dtype: str = "auto", device: str = "cpu", weights: Weights | None = None
) -> tuple[Any, Any]:
    """For the command line: the accelerated model and its tokenizer, without transformers' logs."""
    name = _locate(name)
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)

    # Before the large download.
    plan = _plan(name)
    tokenizer = _from_pretrained(transformers.AutoTokenizer, "tokenizer", name)
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():  # Made from no files.
        raise ValueError(f"cannot load {name}: its tokenizer has no vocabulary (tokenizer.json)")
    model = _model(name, *plan, dtype)
    _check_stops(name, model.generation_config.eos_token_id)
    convert(model.to(device), weights)
    return model, tokenizer


def load_model(
    name: str, dtype: str | torch.dtype, device: str | torch.device, weights: Weights | None
) -> Any:
    name = _locate(name)
    model = _model(name, *_plan(name), dtype)
    convert(model.to(device), weights)
    return model


def _locate(name: str) -> str:
    """A hub name as it is, or the path of a sound folder."""
    path = Path(name).expanduser()
    if path.is_dir():
        _check_folder(path)
        return str(path)
    if path.exists():
        raise ValueError(f"cannot load {name}: it is a file; give the model's folder")
    if name.startswith(("/", ".", "~")):
        raise ValueError(f"cannot load {name}: there is no such folder")
    return name


def _plan(name: str) -> tuple[Any, Any]:
    """The class to load, and its configuration."""
    config = _from_pretrained(transformers.AutoConfig, "configuration", name)
    kind = transformers.AutoModelForCausalLM
    if _mxfp4.is_mxfp4(config):
        del config.quantization_config
        kind = _mxfp4.model_class()
    check_config(config)
    return kind, config


def _model(name: str, kind: Any, config: Any, dtype: str | torch.dtype) -> Any:
    model, loaded = _from_pretrained(
        kind,
        "weights",
        name,
        config=config,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # Otherwise the error points to a report that is hidden.
    )
    _check_weights(name, loaded)
    return model


def _check_folder(folder: Path) -> None:
    """transformers skips some files that it cannot read, and does not name the others."""
    if not (folder / "config.json").is_file():
        raise ValueError(f"cannot load {folder}: the folder has no config.json")
    for path in filter(Path.is_file, (folder / name for name in _TEXT_FILES)):
        try:
            text = path.read_text(encoding="utf-8")
            if text.startswith("\N{BYTE ORDER MARK}"):
                raise ValueError(
                    f"cannot load {path}: it starts with a byte order mark; "
                    "save it as UTF-8 without a BOM"
                )
            if path.suffix == ".json":
                json.loads(text)
        except UnicodeDecodeError as error:
            raise ValueError(f"cannot load {path}: save it as UTF-8") from error
        except json.JSONDecodeError as error:
            raise ValueError(f"cannot load {path}: it is not valid JSON: {error}") from error


def _check_weights(name: str, loaded: dict[str, Any]) -> None:
    """transformers makes up the weights that are missing or of another shape."""
    if missing := sorted(loaded["missing_keys"]):
        raise ValueError(f"cannot load {name}: it lacks {len(missing)} weights, first {missing[0]}")
    if loaded["mismatched_keys"]:
        key, found, expected = min(loaded["mismatched_keys"])
        raise ValueError(
            f"cannot load {name}: {key} has shape {list(found)}, "
            f"but config.json calls for {list(expected)}"
        )
    if unused := sorted(loaded["unexpected_keys"]):
        logging.getLogger("tilewright").warning(
            "%s has %d weights that its config.json leaves unused, first %s",
            name,
            len(unused),
            unused[0],
        )


def _check_stops(name: str, stops: object) -> None:
    """An id in quotes would never match a token, and so never end the text."""
    ids = stops if isinstance(stops, list) else [stops]
    if stops is not None and not all(isinstance(each, int) for each in ids):
        raise ValueError(f"cannot load {name}: eos_token_id must be whole numbers, got {stops!r}")


def _from_pretrained(kind: Any, part: str, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub, JSON, safetensors and tokenizers each have their own.
        first, _, rest = str(error).strip().partition("\n")
        cause = " ".join(f"{first} {rest}".split()) if first.rstrip().endswith(":") else first
        raise ValueError(f"cannot load the {part} of {name}: {cause}") from error
