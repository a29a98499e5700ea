"""The expert and LoRA ops of `vllm_classic`, each in its own calling convention."""

import pytest
import torch

import adapters
import quantizers
from harness import each_device, is_poison, refused
from quantized import E4M3
from routes import assert_routed, random_ids, sorted_routes
from stacks import assert_grouped_product, matrix_of_each_row, random_stack
from tilewright.compat import vllm_classic as layer

T, TOP_K, E, N, K, BLOCK = 11, 3, 5, 64, 128, 16
EMPTY = torch.empty(E, 0, dtype=torch.int32)


@each_device
def test_topk_softmax(anywhere):
    logits, weights = torch.randn(T, 60), anywhere.poisoned((T, TOP_K), torch.float32)
    ids, indices = anywhere.poisoned((2, T, TOP_K), torch.int32)
    assert layer.topk_softmax(weights, ids, indices, logits) is None
    assert_routed(weights, ids, logits)
    assert indices.tolist() == [[j * T + t for j in range(TOP_K)] for t in range(T)]


def aligned(ids):
    """In buffers of the sizes that vLLM gives them."""
    room = ids.numel() + E * (BLOCK - 1)
    outputs = [torch.full((size,), -1, dtype=torch.int32) for size in (room, -(-room // BLOCK), 1)]
    assert layer.moe_align_block_size(ids, E, BLOCK, *outputs) is None
    return outputs


@each_device
@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_moe_align_block_size(dtype):
    ids = torch.randint(1, E, (T, TOP_K), dtype=dtype)
    expected = sorted_routes(ids, E, block_size=BLOCK, padding=ids.numel())
    for name, got in zip(("order", "block_experts", "total"), aligned(ids), strict=True):
        assert got[: len(expected[name])].tolist() == expected[name]
        assert is_poison(got[len(expected[name]) :])


def invoke(a, b, c, ids, *, a_scale=None, b_scale=None, weights=None, top_k=TOP_K, **changes):
    arguments = {
        "mul_routed_weight": weights is not None,
        "top_k": top_k,
        "config": {"BLOCK_SIZE_M": BLOCK, "BLOCK_SIZE_N": 32, "GROUP_SIZE_M": 1},
        "compute_type": c.dtype,
        "use_fp8_w8a8": b.dtype is E4M3,
        "use_int8_w8a16": b.dtype is torch.int8,
    }
    # Only the sorted lists say which expert a route has.
    routing = (
        torch.rand(ids.shape) if weights is None else weights,
        torch.zeros_like(ids),
        *aligned(ids),
    )
    return layer.invoke_fused_moe_kernel(
        a, b, c, a_scale, b_scale, *routing, *(arguments | changes).values()
    )


@each_device
@pytest.mark.parametrize("case", ["float", "int8", "fp8", "fp8_static"])
@pytest.mark.parametrize("top_k", [TOP_K, 1], ids=["first", "second"])
def test_invoke_fused_moe_kernel(anywhere, case, top_k):
    ids, a = random_ids(T, TOP_K, E), anywhere.random((T * TOP_K // top_k, K), torch.bfloat16)
    c, weights = (
        anywhere.poisoned((T, TOP_K, N), a.dtype),
        torch.rand(T, TOP_K) if top_k == 1 else None,
    )
    meaning, scales = {"x": a} | ({} if weights is None else {"row_weights": weights}), {}
    if case == "float":
        b = (stack := random_stack("rows.float", E, N, K))["codes"]
    elif case == "int8":
        stack = random_stack("rows.int8", E, N, K, scales=torch.float32)
        b, scales = stack["codes"].view(torch.int8), {"b_scale": stack["scales"].view(E, N)}
    else:
        stack = random_stack("rows.e4m3", E, N, K, scales=torch.float32, channels_per_scale=N)
        b, scales = stack["codes"].view(E4M3), {"b_scale": stack["scales"].view(E)}
        scale = quantizers.quantize(a, E4M3, (1,)).scales
        if case == "fp8_static":
            scale = scales["a_scale"] = scale / 2
        meaning |= {"x": quantizers.codes_of(a, E4M3, scale), "x_scales": scale}
    before = c.clone()
    assert invoke(a, b, c, ids, weights=weights, top_k=top_k, compute_type="bf16", **scales) is None
    assert_grouped_product(c, before, stack, ids.flatten(), on_gpu=anywhere.on_gpu, **meaning)


@each_device
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("case", ["gptq", "channel", "act_order", "shard", "awq"])
def test_marlin_gemm_moe_takes_what_the_repack_ops_give(anywhere, bits, case):
    options = {
        "group_size": 0 if case == "channel" else 32,
        "zeros": torch.int32 if case == "awq" else None,
    }
    options |= {"order": case in ("act_order", "shard"), "groups": case == "shard"}
    torch.manual_seed(bits)
    stack = random_stack(f"marlin.uint{bits}", E, N, K, **options)
    torch.manual_seed(bits)  # The same codes, as a checkpoint has them.
    checkpoint = random_stack(
        f"{'awq' if case == 'awq' else 'gptq'}.uint{bits}", E, N, K, **options
    )
    repack = layer.awq_marlin_moe_repack if case == "awq" else layer.gptq_marlin_moe_repack
    codes = repack(checkpoint["codes"], EMPTY, K, N, bits)

    zeros, perm = (stack.arguments.get(name, EMPTY) for name in ("zeros", "order"))
    g_idx = stack.arguments.get("groups", (torch.arange(perm.shape[1]) // 32).expand(E, -1))
    kind = layer.ScalarType.uint(bits, None if case == "awq" else 2 ** (bits - 1))
    ids, weights = random_ids(T, TOP_K, E), torch.rand(T, TOP_K)
    tables = (
        stack["scales"],
        zeros,
        g_idx,
        perm,
        torch.zeros(16).int(),
        kind,
        T,
        N,
        K,
        case != "shard",
    )
    for is_first in (True, False):
        a = anywhere.random((T if is_first else T * TOP_K, K), torch.float16)
        rest = (*tables, E, TOP_K, BLOCK, is_first, not is_first)
        out = layer.marlin_gemm_moe(a, codes, aligned(ids)[0], weights, ids, *rest)
        assert (out.shape, out.dtype) == ((T, TOP_K, N), a.dtype)
        meaning = {"on_gpu": anywhere.on_gpu} | ({} if is_first else {"row_weights": weights})
        assert_grouped_product(out, torch.zeros_like(out), stack, ids.flatten(), a, **meaning)


@each_device
@pytest.mark.parametrize("batches", [-1, 3], ids=["rows", "segments"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sbgmv(anywhere, batches, dtype):
    shrink, expand = (
        random_stack("rows.float", E, *shape, dtype=dtype) for shape in [(24, K), (N, 24)]
    )
    starts, lengths = torch.tensor([0, 7, 3, 99]), torch.tensor([2, 3, 4, 99])
    indices = torch.tensor([4, 2, -1, 0, 0, 1, 3, 2, -1, 4, 4, 99])
    groups = (
        {"ids": indices[:T]}
        if batches < 0
        else {"ids": indices, "counts": lengths[:3], "starts": starts}
    )
    matrices, given = matrix_of_each_row(T, **groups), (starts, lengths, indices, batches, 4, T)

    x, inner = anywhere.random((T, K), dtype), anywhere.random((T, 24), torch.float32)
    before, on_gpu = inner.clone(), anywhere.on_gpu
    assert layer.sbgmv_shrink(x, shrink["codes"][:, None], inner, *given, 0.5) is inner
    assert_grouped_product(inner, before, shrink, matrices, x, on_gpu=on_gpu, product_scale=0.5)
    for add_input in (True, False):
        before = (y := anywhere.sliced((T, N), dtype, 8)).clone()
        assert layer.sbgmv_expand(inner, expand["codes"], y, *given, add_input) is y
        added = {"residual": before} if add_input else {}
        assert_grouped_product(y, before, expand, matrices, inner.to(dtype), on_gpu=on_gpu, **added)


def test_compiles():
    def block(x, b, logits):
        weights, (ids, indices) = x.new_empty(T, TOP_K), x.new_empty(2, T, TOP_K, dtype=torch.int32)
        layer.topk_softmax(weights, ids, indices, logits)
        lists, c = [ids.new_zeros(size) for size in (128, 8, 1)], x.new_empty(T, TOP_K, N)
        layer.moe_align_block_size(ids, E, BLOCK, *lists)
        rest = (True, TOP_K, {"BLOCK_SIZE_M": BLOCK}, x.dtype, False, False)
        layer.invoke_fused_moe_kernel(x, b, c, None, None, weights, ids, *lists, *rest)
        return [indices, c, layer.sbgmv_expand(x, b, c[:, 0].clone(), None, None, ids[:, 1])]

    adapters.check_compiles(block, torch.randn(T, K), torch.randn(E, N, K), torch.randn(T, E))


def test_bad_arguments():
    a, b, c = torch.ones(T, K), torch.ones(E, N, K), torch.zeros(T, TOP_K, N)
    ids, y = torch.zeros(T, TOP_K, dtype=torch.int32), c[:, 0]

    def marlin(experts=E, topk=TOP_K, replicate=True):
        tables = (b, EMPTY, EMPTY, EMPTY, EMPTY, layer.scalar_types.uint4b8, T, N, K, True)
        layer.marlin_gemm_moe(a, b, ids, c, ids, *tables, experts, topk, BLOCK, replicate, False)

    for message, call in {
        "`token_expert_indicies` must have shape": lambda: layer.topk_softmax(
            c[..., 0], ids, ids.T, a
        ),
        "`ids` must be below 5": lambda: aligned(ids + E),
        "`compute_type` must be torch.float32": lambda: invoke(a, b, c, ids, compute_type="fp16"),
        "`top_k` must divide the 33 routes": lambda: invoke(a, b, c, ids, top_k=2),
        "`config` must have BLOCK_SIZE_M": lambda: invoke(a, b, c, ids, config={}),
        "`B_scale` must come with": lambda: invoke(a, b.to(torch.int8), c, ids),
        "`scales` must be left out": lambda: invoke(a, b, c, ids, b_scale=torch.ones(E)),
        "`x_scales` must be left out": lambda: invoke(a, b, c, ids, a_scale=torch.ones(1)),
        "`b_q_weights` must have 4 experts": lambda: marlin(experts=4),
        r"`topk_ids` must have shape \[11, 2\]": lambda: marlin(topk=2),
        r"`a` must have shape \[33, 128\]": lambda: marlin(replicate=False),
        "`lora_indices_tensor` must have 11 or more": lambda: layer.sbgmv_shrink(a, b, y),
        "`seq_len_tensor` must have 2 or more": lambda: layer.sbgmv_expand(
            a, b, y, None, None, ids[0], 2
        ),
        r"`w_t_all` must be \[adapters": lambda: layer.sbgmv_expand(
            a, b[None], y, None, None, ids[:, 0]
        ),
    }.items():
        with refused(message, c):
            call()
