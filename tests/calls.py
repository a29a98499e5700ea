"""One valid call of each op, with its options set, for tests of what holds for every op."""

import hashlib
import inspect

import pytest
import torch

from harness import assert_same_bits, bits
from quantized import random_bytes, random_scales
from tilewright import ops

OPS = [name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))]
each_op = pytest.mark.parametrize("op", OPS)

THREADED_ROWS = 200  # Enough work for several threads, in every op that has threads.
# Arguments whose first dimension must be contiguous.
CONTIGUOUS = {
    "gather_packed_rows": {"packed"},
    "linear": {"bias"},
    "project_latent": {"query_norm", "latent_norm"},
    "quantized_linear": {"bias"},
    "rms_norm": {"weight", "bias"},
    "rms_norm_quantize": {"weight", "bias"},
    "route_tokens": {"bias"},
    "unsort_routes": {"total"},
}
# Arguments that are lists. An example holds the one tensor of each.
_LISTS = {"copy_pages": {"caches", "sources"}, "transpose_pages": {"caches"}}
_WIDTH, _HEADS, _HEAD_SIZE, _PAGE_SIZE = 528, 6, 88, 16


def _floats(*shape):
    return torch.randn(shape).bfloat16()


def _filters(rows):
    return {
        "logits": _floats(rows, _WIDTH),
        "temperature": torch.rand(rows) + 0.5,
        "min_p": torch.rand(rows) / 20,
        "top_k": torch.randint(20, 200, (rows,)),
        "top_p": torch.rand(rows) / 2 + 0.5,
    }


def _caches(pages):
    shape = (pages, _HEADS // 2, _PAGE_SIZE, _HEAD_SIZE)
    return {
        "key_cache": _floats(*shape).to(torch.float8_e4m3fn),
        "value_cache": _floats(*shape).to(torch.float8_e4m3fn),
        "key_scale": 0.5,
        "value_scale": 0.25,
        "layout": "packed",
    }


def _codes(rows):
    return torch.randint(-128, 128, (rows, _WIDTH), dtype=torch.int8)


def _groups(rows):
    shape = (rows, 5)
    return {
        "scales": torch.rand(shape),
        "zeros": torch.randint(200, 300, shape, dtype=torch.int32),
        "group_size": 128,
    }


def _latent_planes(rows):
    return {
        "values": _floats(rows, 448).to(torch.float8_e4m3fn),
        "rope": _floats(rows, 64),
        "scales": torch.randint(256, (rows, 7), dtype=torch.uint8),
    }


def _latent_cache(rows):
    return {
        "cache": torch.randint(256, (max(rows, 1), 1728), dtype=torch.uint8),
        "slots": torch.arange(rows) * 2 + torch.randint(2, (rows,)),
        "page_size": 2,
    }


def _quantized_weight(channels):
    return {
        "codes": random_bytes(channels, _WIDTH // 2),
        "scales": random_scales((channels, 11), torch.bfloat16, 2**-6, powers_of_two=True),
        "zeros": random_bytes(channels, 11, below=16),
        "code": "uint4",
    }


def _permuted(rows):
    return {"x": _floats(rows, _WIDTH), "order": torch.randperm(2 * rows) - 1, "routes": 2}


_EXAMPLES = {
    "activate": lambda rows: {
        "out": _floats(rows, _WIDTH),
        "x": _floats(rows, 2 * _WIDTH),
        "activation": "swiglu_oai",
        "gate": "interleaved",
        "alpha": 1.25,
        "limit": 1.5,
    },
    "activate_quantize": lambda rows: (
        _EXAMPLES["activate"](rows) | {"out": _codes(rows), **_groups(rows)}
    ),
    "add_lora": lambda rows: {
        "out": _floats(rows, 200),
        "x": _floats(rows, _WIDTH),
        "shrink": _floats(3, 24, _WIDTH) / 16,
        "expand": _floats(3, 200, 24),
        "ids": torch.arange(rows) % 3,
        "scale": 0.75,
    },
    "advance_requests": lambda rows: {
        **{name: torch.full((rows,), -5) for name in ("tokens", "positions", "slots")},
        "key_counts": torch.randint(3 * _PAGE_SIZE, (rows,)),
        "sampled": torch.randint(_WIDTH, (rows,)),
        "page_table": torch.randint(99, (rows, 3)),
        "page_size": _PAGE_SIZE,
        "pages": torch.full((3 * rows,), -5),
        "page_starts": torch.zeros(rows + 1, dtype=torch.int64),
        **{name: torch.full((rows,), -5) for name in ("page_counts", "last_counts")},
    },
    "apply_penalties": lambda rows: {
        "logits": _floats(rows, _WIDTH),
        "generated_tokens": torch.randint(-1, _WIDTH, (rows, 30)),
        "prompt_tokens": torch.randint(-1, _WIDTH, (rows, 20)),
        "repetition": torch.rand(rows) + 1,
        "frequency": torch.rand(rows),
        "presence": torch.rand(rows),
    },
    "combine_routes": lambda rows: {
        "out": _floats(rows, _WIDTH),
        "rows": _floats(30, _WIDTH),
        "positions": torch.randint(-1, 30, (rows, 3)),
        "weights": torch.rand(rows, 3),
    },
    "copy_pages": lambda rows: {
        "caches": _floats(rows, _WIDTH),
        "pairs": torch.stack([torch.randperm(rows), torch.randperm(rows)], 1),
        "sources": _floats(rows, _WIDTH),
    },
    "dequantize": lambda rows: {
        "out": _floats(rows, _WIDTH),
        "codes": _codes(rows),
        **_groups(rows),
    },
    "dequantize_weight": lambda rows: {
        "out": _floats(rows, _WIDTH),
        **_quantized_weight(rows),
        "offsets": _floats(rows, 11),
        "groups": torch.randint(11, (_WIDTH,)),
    },
    "filter_logits": lambda rows: {"out": _floats(rows, _WIDTH), **_filters(rows)},
    "gather_columns": lambda rows: {
        "out": _floats(rows, 600),
        "x": _floats(rows, _WIDTH),
        "columns": torch.randint(_WIDTH, (600,)),
    },
    "gather_packed_rows": lambda rows: {
        "out": _floats(rows, _WIDTH),
        "packed": _floats(40, _WIDTH),
        "indices": torch.randint(40, (rows,)),
    },
    "grouped_linear": lambda rows: {
        "out": _floats(rows, 2, 20),
        "x": _floats(rows, _WIDTH),
        "codes": _floats(3, 40, _WIDTH) / 16,
        "ids": torch.randint(3, (rows, 2)),
        "bias": _floats(3, 40),
        "product_scale": 0.75,
        "activation": "swiglu_oai",
        "gate": "halves",
        "alpha": 1.25,
        "limit": 1.5,
        "row_weights": torch.rand(rows, 2),
        "residual": _floats(rows, 2, 20),
        "residual_scale": 0.5,
    },
    "linear": lambda rows: {
        "out": _floats(rows, 40),
        "x": _floats(rows, _WIDTH),
        "weight": _floats(80, _WIDTH) / 16,
        "bias": _floats(80),
        "activation": "swiglu_oai",
        "gate": "halves",
        "alpha": 1.25,
        "limit": 1.5,
        "residual": _floats(rows, 40),
    },
    "map_slots": lambda rows: {
        "slots": torch.full((rows,), -5),
        "positions": torch.randint(3 * _PAGE_SIZE, (rows,)),
        "page_table": torch.randint(100, (rows, 3), dtype=torch.int32),
        "query_starts": torch.arange(rows + 1),
        "page_size": _PAGE_SIZE,
    },
    "mask_vocabulary": lambda rows: {
        "out": torch.full((rows, 400), -5, dtype=torch.int32),
        "outside": torch.zeros(rows, 400, dtype=torch.bool),
        "ids": torch.randint(100, (rows, 400), dtype=torch.int32),
        **{"start": 10, "end": 40, "padding": 3, "added_start": 70, "added_end": 90},
    },
    "mix_experts": lambda rows: {
        "out": _floats(rows, _WIDTH),
        "x": _floats(rows, _WIDTH),
        "ids": torch.randint(2, 5, (rows, 2)),
        "route_weights": torch.rand(rows, 2),
        "up_codes": _floats(3, 40, _WIDTH) / 16,
        "up_bias": _floats(3, 40),
        "down_codes": _floats(3, _WIDTH, 20),
        "down_bias": _floats(3, _WIDTH),
        "activation": "swiglu_oai",
        "gate": "interleaved",
        "alpha": 1.25,
        "limit": 1.5,
        "weighs_inputs": True,
        "first_expert": 2,
        "residual": _floats(rows, _WIDTH),
    },
    "pack_weight": lambda rows: {
        "packed": _floats(3, rows, _WIDTH),
        "weight": _floats(3, rows, _WIDTH),
    },
    "paged_attention": lambda rows: {
        "out": _floats(rows, _HEADS, _HEAD_SIZE),
        "query": _floats(rows, _HEADS, _HEAD_SIZE),
        **_caches(4),
        "page_table": torch.rand(rows, 4).argsort(),
        "query_starts": torch.arange(rows + 1),
        "key_counts": torch.randint(50, 4 * _PAGE_SIZE, (rows,)),
        "scale": 0.2,
        "causal": False,
        "causal_flags": torch.rand(rows) < 0.5,
        "window": 45,
        "soft_cap": 3.0,
        "alibi_slopes": torch.rand(_HEADS) / 8,
        "sinks": torch.randn(_HEADS),
        "log_sum_exp": torch.randn(rows, _HEADS),
    },
    "permute_quantize": lambda rows: {
        "out": _codes(2 * rows),
        **_permuted(rows),
        **_groups(2 * rows),
        "factors": torch.rand(4, _WIDTH),
        "ids": torch.randint(3, 7, (rows, 2)),
        "first_expert": 3,
    },
    "permute_rows": lambda rows: {"out": _floats(2 * rows, _WIDTH), **_permuted(rows)},
    "quantize": lambda rows: {
        "out": _codes(rows),
        "x": _floats(rows, _WIDTH),
        **_groups(rows),
        "formula": "divide",
    },
    "quantize_latent": lambda rows: {**_latent_planes(rows), "key": _floats(rows, 512)},
    "quantized_linear": lambda rows: {
        "out": _floats(rows, 40),
        "x": _floats(rows, _WIDTH),
        **_quantized_weight(80),
        "groups": torch.randint(11, (_WIDTH,)),
        "order": torch.randperm(_WIDTH),
        "bias": _floats(80),
        "product_scale": 0.75,
        "activation": "swiglu_oai",
        "gate": "halves",
        "alpha": 1.25,
        "limit": 1.5,
        "residual": _floats(rows, 40),
        "residual_scale": 0.5,
    },
    "repack_weight": lambda rows: {
        "out": random_bytes(32 * rows, _WIDTH // 2),
        **_quantized_weight(32 * rows),
        "order": torch.randperm(_WIDTH),
        "out_format": "rows",
        "scales_out": _floats(rows, 11, 32),
        "zeros_out": random_bytes(rows, 11, 32),
    },
    "rms_norm": lambda rows: {
        **{name: _floats(rows, _WIDTH) for name in ("out", "x", "residual", "residual_out")},
        "weight": _floats(_WIDTH),
        "eps": 0.1,
        "weight_offset": 1.0,
        "bias": _floats(_WIDTH),
        "residual_scale": 0.5,
        "rstd": torch.randn(rows),
    },
    "rms_norm_quantize": lambda rows: (
        _EXAMPLES["rms_norm"](rows) | {"out": _codes(rows), **_groups(rows)}
    ),
    "rotary": lambda rows: {
        "query": _floats(rows, _WIDTH),
        "key": _floats(rows, _HEADS // 2, _HEAD_SIZE),
        "positions": 39 - torch.arange(rows) % 40,
        "cos_sin": _floats(42, 80),
        "head_size": _HEAD_SIZE,
        "interleaved": True,
        "channel_offset": 4,
        "inverse": True,
        "position_offsets": 2 - torch.arange(rows) % 3,
    },
    "route_tokens": lambda rows: {
        "weights": torch.rand(rows, 6),
        "ids": torch.full((rows, 6), -5),
        "logits": _floats(rows, 72),
        "scoring": "sigmoid",
        "bias": torch.rand(72) / 4,
        "groups": 6,
        "kept_groups": 3,
        "group_top": 2,
        "renormalize": True,
        "eps": 0.125,
        "scale": 2.5,
        "scores": torch.rand(rows, 72),
    },
    "sample": lambda rows: {
        "tokens": torch.full((rows,), -5),
        "seeds": torch.randint(2**40, (rows,)),
        "steps": torch.arange(rows),
        **_filters(rows),
    },
    "head_linear": lambda rows: {
        "out": _floats(rows, _HEADS, 40),
        "x": _floats(rows, _HEADS, _HEAD_SIZE),
        "weight": _floats(_HEADS, _HEAD_SIZE, 40),
    },
    "project_latent": lambda rows: {
        "query_latent": _floats(rows, _HEADS, 48),
        "query_rope": _floats(rows, _HEADS, 8),
        "latent_cache": _floats(rows + 2, 2, 48),
        "rope_cache": _floats(rows + 2, 1, 2, 16),
        "x": _floats(rows, _WIDTH),
        "slots": torch.randperm(2 * rows)[:rows],
        "cos": _floats(rows, 8) / 4,
        "sin": _floats(rows, 8) / 4,
        "down_weight": _floats(_WIDTH // 16, 96, 16) / 32,
        "up_weight": _floats(2, _HEADS * 24, 16) / 32,
        "head_weight": _floats(_HEADS, 16, 48) / 4,
        "query_norm": _floats(32),
        "latent_norm": _floats(48),
        "normed_query": _floats(rows, 32),
    },
    "select_keys": lambda rows: {
        "positions": torch.full((rows, 20), -5, dtype=torch.int32),
        "query": _floats(rows, _HEADS, _HEAD_SIZE).mul(4).round(),
        "weights": _floats(rows, _HEADS).mul(4).round(),
        "keys": _floats(4, _PAGE_SIZE, _HEAD_SIZE).mul(4).round(),
        "page_table": torch.rand(rows, 4).argsort(),
        "key_counts": torch.randint(10, 4 * _PAGE_SIZE, (rows,)),
        "query_ends": torch.arange(rows) + 1,
    },
    "sort_routes": lambda rows: {
        "order": torch.full((3 * rows + 21,), -5),
        "ids": torch.randint(-1, 7, (rows, 3)),
        "experts": 7,
        "block_size": 4,
        "positions": torch.full((rows, 3), -5),
        "ends": torch.zeros(7, dtype=torch.int32),
        "counts": torch.zeros(7, dtype=torch.int64),
        "active": torch.zeros(7, 2, dtype=torch.int64),
        "block_experts": torch.full((rows + 6,), -5),
    },
    "sparse_attention": lambda rows: {
        "out": _floats(rows, _HEADS, 512),
        "query": _floats(rows, _HEADS, 512),
        "key_cache": _floats(4, _PAGE_SIZE, 512),
        "value_cache": _floats(4, _PAGE_SIZE, 512),
        "indices": torch.randint(-1, 20, (rows, 15)),
        "scale": 0.05,
        "sinks": torch.randn(_HEADS),
        "log_sum_exp": torch.randn(rows, _HEADS),
        "query_rope": _floats(rows, _HEADS, 64),
        "rope_cache": _floats(4, _PAGE_SIZE, 64),
        "page_table": torch.rand(rows, 4).argsort(),
        "key_counts": torch.randint(50, 4 * _PAGE_SIZE, (rows,)),
        "query_starts": torch.arange(rows + 1),
        "causal": True,
        "block_size": 3,
        "index_counts": torch.randint(8, 16, (rows,)),
    },
    "store_latent": lambda rows: _latent_cache(rows) | _latent_planes(rows),
    "transpose_pages": lambda rows: {
        "caches": _floats(rows, _WIDTH),
        "pages": torch.randperm(rows),
        "rows": 2,
        "columns": 3,
    },
    "unsort_routes": lambda rows: {
        "ids": torch.full((rows, 3), -5),
        "order": torch.randperm(4 * rows),
        "block_experts": torch.randint(7, (rows,)),
        "total": torch.tensor([4 * rows]),
        "block_size": 4,
    },
    "write_latent_cache": lambda rows: {**_latent_cache(rows), "key": _floats(rows, 512)},
    "write_kv_cache": lambda rows: {
        **_caches(max(rows, 1)),
        "key": _floats(rows, _HEADS // 2, _HEAD_SIZE),
        "value": _floats(rows, _HEADS // 2, _HEAD_SIZE),
        "slots": torch.arange(rows) * _PAGE_SIZE + torch.randint(_PAGE_SIZE, (rows,)),
    },
}


def example(op, rows=5):
    """The arguments, by name: new tensors each time, with the same values."""
    torch.manual_seed(rows)
    return _EXAMPLES[op](rows)


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def on_gpu(arguments):
    return arguments | {name: tensor.cuda() for name, tensor in tensors_of(arguments).items()}


def written_by(op):
    """The example's arguments that PyTorch is told the op writes."""
    schema = getattr(torch.ops.tilewright, op).default._schema
    return [each.name for each in schema.arguments if each.alias_info and each.name in example(op)]


def passed(op, arguments):
    """The arguments as the op takes them."""
    tensors = tensors_of(arguments)
    return arguments | {name: [tensors[name]] for name in _LISTS.get(op, ()) if name in tensors}


def called(op, arguments):
    getattr(ops, op)(**passed(op, arguments))
    return arguments


def assert_same_tensors(got, expected):
    for name, tensor in tensors_of(expected).items():
        assert_same_bits(got[name], tensor)


def digest_of_every_op():
    digest = hashlib.sha256()
    for op in OPS:
        for tensor in tensors_of(called(op, example(op, THREADED_ROWS))).values():
            digest.update(bits(tensor).numpy())
    return digest.hexdigest()
