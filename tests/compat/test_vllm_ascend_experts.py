"""The expert and LoRA ops of `vllm_ascend`, each in its own calling convention."""

import itertools

import pytest
import torch

import adapters
import quantizers
import references
from harness import assert_rounded, assert_same_bits, each_device, each_float, refused
from quantized_products import random_input
from routes import assert_routed, permuted, random_ids, sorted_routes
from stacks import assert_grouped_product, matrix_of_each_row, random_stack
from tilewright.compat import vllm_ascend as layer

M, E, N, K = 21, 4, 64, 128
ENDS = torch.tensor([3, 3, 4, 19])


@each_device
@each_float
def test_moe_gating_top_k(anywhere, dtype):
    x, bias = anywhere.random((M, 64), dtype), torch.rand(64).to(dtype)
    for mode, renorm, norm_type in itertools.product((0, 1), repeat=3):
        given = bias if mode else None
        y, ids, out = layer.moe_gating_top_k(
            x, 6, 3, 8, mode, renorm, norm_type, bool(mode), 2.5, 0.125, given
        )
        assert (y.dtype, ids.dtype, out.dtype) == (dtype, torch.int32, torch.float32)
        options = {"scoring": ("softmax", "sigmoid")[norm_type], "bias": given, "scale": 2.5}
        options |= {"groups": 8, "kept_groups": 3, "group_top": 1 + mode}
        options |= {"renormalize": bool(renorm or norm_type), "eps": 0.125}
        assert_routed(y, ids, x, **options, scores=out if mode else None)
        assert mode or (out.shape == x.shape and not out.any())


def filled(values, length, filler):
    return values + [filler] * (length - len(values))


@each_device
@pytest.mark.parametrize("count_type", [0, 1, 2])
@pytest.mark.parametrize("row_idx_type", [0, 1])
def test_init_routing_of_a_range_of_experts(anywhere, count_type, row_idx_type):
    x, ids, scale = anywhere.random((M, 40), torch.float16), random_ids(M, 3, 9), torch.rand(M)
    expected = sorted_routes(ids, 5, first_expert=2)
    expected["active"] = filled(expected["active"], 9, [0, 0])
    order = torch.tensor(filled(expected["order"], 3 * M, -1))
    for active_num, rows in [(-1, 63), (0, 63), (10, 10), (100, 63)]:
        out, indices, counts, scales = layer.npu_moe_init_routing_custom(
            x,
            ids,
            scale=scale,
            active_num=active_num,
            expert_num=9,
            expert_tokens_num_type=count_type,
            expert_tokens_num_flag=True,
            quant_mode=-1,
            active_expert_range=[2, 7],
            row_idx_type=row_idx_type,
        )
        assert_same_bits(out, permuted(x, order[:rows], 3))
        assert_same_bits(scales, permuted(scale[:, None], order[:rows], 3).flatten())
        assert indices.tolist() == (order.tolist() if row_idx_type else expected["positions"])
        assert counts.tolist() == expected[("ends", "counts", "active")[count_type]]
        assert (indices.dtype, counts.dtype) == (torch.int32, torch.int64)


@each_device
@pytest.mark.parametrize("case", ["static", "dynamic", "smooth", "smooth_by_expert"])
@pytest.mark.parametrize("capacity", [0, 6])
def test_init_routing_quantises(anywhere, case, capacity):
    x, ids = anywhere.random((M, 48), torch.bfloat16), random_ids(M, 2, 7, skewed=True)
    low = 0 if capacity else 1
    expected = sorted_routes(ids, 7 - low, low, capacity)
    order = torch.tensor(filled(expected["order"], 0 if capacity else 2 * M, -1))
    shape = {"static": (1,), "smooth": (1, 48), "smooth_by_expert": (7 - low, 48)}.get(case)
    scale, offset = (
        shape and 40 * torch.rand(shape),
        torch.tensor([2.75]) if case == "static" else None,
    )
    out, indices, counts, scales = layer.npu_moe_init_routing_custom(
        x,
        ids,
        scale=scale,
        offset=offset,
        expert_capacity=capacity or -1,
        expert_num=7,
        drop_pad_mode=int(capacity > 0),
        quant_mode=int(case != "static"),
        active_expert_range=[low, 7],
    )
    assert out.shape == ((7, 6, 48) if capacity else (2 * M, 48))
    assert indices.tolist() == expected["positions"]
    assert not counts.any()
    factors = (
        scale[(ids.flatten()[order] - low).clamp(min=0)] if case == "smooth_by_expert" else scale
    )
    values = permuted(x, order, 2).double() * (1 if factors is None else factors)
    if case == "static":
        values = (values + offset).float().masked_fill(order[:, None] < 0, 0)
        codes, steps = values.round().clamp(-128, 127).to(torch.int8), torch.zeros(len(order))
    else:
        codes, steps, _ = quantizers.quantize(
            values.float(), torch.int8, order.shape, formula="divide"
        )
    assert_same_bits(out.flatten(0, -2), codes)
    assert_same_bits(scales, steps)


@each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_moe_grouped_matmul(anywhere, dtype):
    stack, x = random_stack("columns.float", E, N, K, dtype=dtype), anywhere.random((M, K), dtype)
    pairs = torch.tensor([[1, 5], [3, 11], [0, 0], [2, 4]])
    (out,) = layer.moe_grouped_matmul(x, stack["codes"], pairs, 2, 0, 2)
    matrices = torch.tensor([1] * 5 + [3] * 11 + [-1] * 5)
    assert out.dtype is dtype
    assert_grouped_product(out, torch.zeros_like(out), stack, matrices, x, on_gpu=anywhere.on_gpu)
    assert layer.moe_grouped_matmul(x[:0], stack["codes"], pairs * 0, 2, 0, 2)[0].shape == (0, N)


def assert_swiglu_codes(results, stack, x, x_scale, bias=None):
    codes, scales, offset = results
    matrices = matrix_of_each_row(M, ends=ENDS)
    weights = torch.stack([each.exact for each in stack.weights])[matrices]
    sums = torch.einsum("mk,mnk->mn", x.double(), weights) + (0 if bias is None else bias[matrices])
    hidden = references.activate(sums * x_scale[:, None], "silu", "halves")
    hidden[matrices < 0] = 0
    steps = hidden.abs().amax(1) / 127
    assert_rounded(scales, steps, slack=2e-5 * steps)
    assert codes.dtype is torch.int8
    assert ((codes - (hidden / steps[:, None]).nan_to_num(0)).abs() < 0.51).all()
    assert offset.dtype is torch.float32
    assert not offset.any()


@each_device
@pytest.mark.usefixtures("anywhere")
@each_float
def test_grouped_matmul_swiglu_quant_of_a_stack_or_a_list(dtype):
    stack, (x, x_scale) = (
        random_stack("columns.int8", E, N, K, scales=dtype),
        random_input("int8_token", M, K).values(),
    )
    given, rest = (stack["codes"], stack["scales"].view(E, N)), (x_scale.flatten(), ENDS)
    results = layer.grouped_matmul_swiglu_quant(x, *given, *rest, bias=torch.ones(E, N))
    assert_swiglu_codes(results, stack, x, rest[0])
    assert results[2].shape == ()
    lists = ([each.clone() for each in tensor] for tensor in given)
    results = layer.grouped_matmul_swiglu_quant_weight_nz_tensor_list(x, *lists, *rest)
    assert_swiglu_codes(results, stack, x, rest[0])
    assert results[2].shape == (M,)


@each_device
@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("group_size", [0, 32])
def test_grouped_matmul_swiglu_quant_of_4_bit_weights(group_size):
    stack = random_stack("columns.int4", E, N, K, group_size, scales=torch.float32)
    packed = stack["scales"].squeeze(1).view(torch.uint32).long() | 0x1234 << 32
    x, x_scale = random_input("int8_token", M, K).values()
    for bias in (None, 50 * torch.randn(E, N)):
        results = layer.grouped_matmul_swiglu_quant(
            x, stack["codes"], packed, x_scale.flatten(), ENDS, bias=bias
        )
        assert_swiglu_codes(results, stack, x.int() - 8, x_scale.flatten(), bias)


@each_device
@pytest.mark.parametrize("name", ["bgmv", "sgmv"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_lora(anywhere, name, dtype):
    shrink, expand = (
        random_stack("rows.float", E, *shape, dtype=dtype) for shape in [(12, K), (N, 12)]
    )
    groups = {"ids": torch.randint(-1, E, (M,))}
    if name == "sgmv":
        groups = {"ids": torch.tensor([2, -1, 0, 2]), "counts": torch.tensor([5, 3, 0, 9])}
    matrices, on_gpu = matrix_of_each_row(M, **groups), anywhere.on_gpu
    x, inner = anywhere.random((M, K), dtype), anywhere.random((M, 12), torch.float32)
    before = inner.clone()
    assert (
        getattr(layer, f"{name}_shrink")(x, shrink["codes"], *groups.values(), inner, 0.5) is None
    )
    assert_grouped_product(inner, before, shrink, matrices, x, on_gpu=on_gpu, product_scale=0.5)

    before = (y := anywhere.random((M, 100), dtype)).clone()
    assert (
        getattr(layer, f"{name}_expand")(
            inner, expand["codes"][:, None], *groups.values(), y, 20, N
        )
        is y
    )
    new, old = y[:, 20:84], before[:, 20:84]
    assert_grouped_product(new, old, expand, matrices, inner, on_gpu=on_gpu, residual=old)
    old.copy_(new)
    assert_same_bits(y, before)


def test_compiles():
    def block(x, weight, scales):
        y, ids, _ = layer.moe_gating_top_k(x[:, :E], 2, 1, 1, 0, 1, 0, False, 1.0, 1e-20)
        rows, _, ends, x_scale = layer.npu_moe_init_routing_custom(
            x, ids, expert_num=E, expert_tokens_num_flag=True, quant_mode=1
        )
        return [y, *layer.grouped_matmul_swiglu_quant(rows, weight, scales, x_scale, ends)]

    weight = torch.randint(-128, 128, (E, K, N), dtype=torch.int8)
    adapters.check_compiles(block, torch.randn(M, K), weight, torch.rand(E, N))


def test_bad_arguments():
    x, y, weight = torch.ones(M, K), torch.zeros(M, N), torch.ones(E, N, K)
    ids = torch.zeros(M, 2, dtype=torch.int32)
    drops = {"drop_pad_mode": 1, "expert_capacity": 2}

    def init(**options):
        return lambda: layer.npu_moe_init_routing_custom(
            x, ids, **{"expert_num": E, "quant_mode": 1} | options
        )

    def gate(k=2, groups=1, renorm=0):
        return lambda: layer.moe_gating_top_k(x, k, 1, groups, 0, renorm, 0, False, 1.0, 0.0)

    for message, call in {
        "`k` must be positive": gate(k=0),
        "`renorm` must be one of 0, 1, got 2": gate(renorm=2),
        "`groups` must divide the 128 experts": gate(groups=3),
        "`expert_num` must be positive, got -1": init(expert_num=-1),
        "`active_expert_range` must be two ascending": init(active_expert_range=[2, 5]),
        "`quant_mode` must be one of -1, 0, 1": init(quant_mode=2),
        "`offset` must come with `quant_mode` 0": init(quant_mode=0),
        "`scale` must come with `quant_mode` 0": init(quant_mode=0, offset=x[0, :1]),
        "`scale` must have one row, or one for each expert": init(scale=x[:3]),
        "`expert_capacity` must be positive": init(drop_pad_mode=1),
        "`active_expert_range` must be whole": init(**drops, active_expert_range=[1, 4]),
        "`row_idx_type` must be 0": init(**drops, row_idx_type=1),
        "`expert_tokens_num_type` must be 1": init(**drops, expert_tokens_num_flag=True),
        "`group_list` must have rows of": lambda: layer.moe_grouped_matmul(
            y, weight, ENDS, 2, 0, 0
        ),
        "must have an entry for each expert": lambda: (
            layer.grouped_matmul_swiglu_quant_weight_nz_tensor_list(x, [], [], x, ENDS)
        ),
        "must stay within the 64 columns": lambda: layer.bgmv_expand(x, weight, ids[:, 0], y, 1, N),
        "`ids` must be below 4": lambda: layer.bgmv_shrink(x, weight, ids[:, 0] + E, y, 1.0),
        r"`ids` must have shape \[4\]": lambda: layer.sgmv_shrink(x, weight, ids[0], ENDS, y, 1.0),
    }.items():
        with refused(message, y):
            call()
