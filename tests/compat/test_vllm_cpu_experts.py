"""The expert layers of `vllm_cpu`, each in its own calling convention."""

import pytest
import torch

import adapters
from harness import assert_same_bits, each_device, each_float, refused
from quantized import E4M3
from routes import random_ids
from stacks import assert_mixed, exact_inputs, random_stack
from tilewright.compat import vllm_cpu as layer

M, E, K, INNER = 9, 4, 256, 128
OAI = {"activation": "swiglu_oai", "gate": "interleaved"}
# For each `moe_comp_method`: the weights, their dtype and options, and what x is quantised to.
METHODS = [
    ("rows.float", torch.bfloat16, {}, "none"),
    ("rows.int8", torch.int8, {"scales": torch.float32}, "int8"),
    (
        "rows.e4m3",
        E4M3,
        {"scales": torch.float32, "group_size": 128, "channels_per_scale": 96},
        "none",
    ),
    ("gptq.uint4", torch.int32, {"scales": torch.bfloat16, "group_size": 64}, "int8"),
    ("rows.e2m1", torch.uint8, {"group_size": 32}, "none"),
]


def projections(kind, **options):
    return [random_stack(kind, E, *shape, **options) for shape in [(2 * INNER, K), (K, INNER)]]


def routing():
    return random_ids(M, 3, E), torch.rand(M, 3)


@each_float
def test_cpu_fused_moe(cpu, dtype):
    up, down = projections("rows.float", dtype=dtype)
    packed = [cpu.poisoned(each["codes"].shape, dtype) for each in (up, down)]
    for stack, target in zip((up, down), packed, strict=True):
        assert layer.prepack_moe_weight(stack["codes"], target, "amx") is None
    x, (ids, weights) = cpu.random((M, K), dtype), routing()
    biases = {"up_bias": cpu.random((E, 2 * INNER), dtype), "down_bias": cpu.random((E, K), dtype)}
    for act in ("silu", "gelu", "gelu_tanh", "swigluoai"):
        out, options = (
            cpu.poisoned((M, K), dtype),
            OAI if act == "swigluoai" else {"activation": act},
        )
        assert (
            layer.cpu_fused_moe(out, x, *packed, *biases.values(), weights, ids, False, act, "vec")
            is None
        )
        assert_mixed(out, x, ids, weights, up, down, on_gpu=False, **biases, **options)
    before = weights.clone()
    layer.cpu_fused_moe(
        out, x, *packed, None, None, weights[:, :1], ids[:, :1], True, "silu", "neon"
    )
    assert_mixed(out, x, ids[:, :1], None, up, down, on_gpu=False)
    assert_same_bits(weights, before)


def stored(stack, method, is_vnni):
    """The weight, scales and zeros, as vLLM prepares them."""
    codes, scales = stack["codes"].view(METHODS[method][1]), stack.arguments.get("scales")
    if method == 3:
        codes, zeros, scales = layer.convert_weight_packed_scale_zp(
            codes, stack["zeros"], scales, 1
        )
        return codes, scales, zeros
    if method == 1:
        scales = scales.flatten()
    if method == 4 and is_vnni:
        scales = layer.convert_scale_packed(scales)
    return layer.convert_weight_packed(codes) if is_vnni else codes, scales, None


@each_device
@pytest.mark.parametrize(
    ("method", "is_vnni"),
    [*((method, True) for method in range(5)), (0, False), (1, False), (2, False), (4, False)],
)
def test_fused_experts_cpu(anywhere, method, is_vnni):
    kind, _, options, x_code = METHODS[method]
    up, down = projections(kind, **options)
    (w1, s1, z1), (w2, s2, z2) = (stored(each, method, is_vnni) for each in (up, down))
    x, (ids, weights) = exact_inputs(M, K, x_code), routing()
    biases = {"up_bias": torch.randn(E, 2 * INNER), "down_bias": torch.randn(E, K)}
    tables = (method, s1, s2, z1, z2, [96, 128] if method == 2 else None)

    def call(x, inplace, *rest):
        return layer.fused_experts_cpu(x, w1, w2, weights, ids, inplace, *tables, *rest, is_vnni)

    given = {"on_gpu": anywhere.on_gpu, "x_code": x_code}
    assert_mixed(call(x, False, None, None, None, 0.5), x, ids, weights, up, down, **given)
    out = call(x, False, *biases.values(), 1.25, 2.0)
    assert out.dtype is x.dtype
    assert_mixed(out, x, ids, weights, up, down, **given, **biases, **OAI, alpha=1.25, limit=2.0)
    assert call(x, True, *biases.values(), 1.25, 2.0) is x
    assert_same_bits(x, out)


def packed_by_pytorch(stack, group_size, bias):
    size = stack.depth if group_size == -1 else group_size
    experts = zip(
        stack["codes"], stack["scales"], [None] * E if bias is None else bias, strict=True
    )
    pack = torch.ops.aten._dyn_quant_pack_4bit_weight
    return torch.stack([pack(*each, size, stack.depth, stack.channels) for each in experts])


@pytest.mark.parametrize(
    ("dtype", "group_size"), [(torch.bfloat16, -1), (torch.float32, 32)], ids=str
)
def test_dynamic_4bit_int_moe(cpu, dtype, group_size):
    options = {"group_size": max(group_size, 0), "scales": torch.float32, "zeros": None}
    up, down = (
        random_stack("rows.uint4", E, *shape, **options) for shape in [(192, 352), (352, 96)]
    )
    for tokens, kind, on_input in [(1, 0, False), (M, 1, False), (40, 2, True)]:
        x, ids = cpu.random((tokens, 352), dtype), random_ids(tokens, 2, E, dtype=torch.int64)
        weights = 2.0 ** -torch.randint(3, ids.shape)
        biases = [torch.randn(E, each.channels) if kind else None for each in (up, down)]
        packed = [
            cpu.put(packed_by_pytorch(each, group_size, bias))
            for each, bias in zip((up, down), biases, strict=True)
        ]
        out = layer.dynamic_4bit_int_moe(
            x, ids, weights, *packed, 352, 96, group_size, on_input, kind
        )
        assert out.dtype is dtype
        meaning = {"activation": "swiglu_oai" if kind == 1 else "silu", "weighs_inputs": on_input}
        meaning |= {"up_bias": biases[0], "down_bias": biases[1]}
        assert_mixed(out, x, ids, weights, up, down, on_gpu=False, **meaning)


@pytest.mark.usefixtures("gpu")
def test_dynamic_4bit_int_moe_on_a_gpu():
    up, down = projections("rows.uint4", group_size=32, scales=torch.float32, zeros=None)
    x, (ids, weights) = torch.randn(M, K).half(), routing()
    given = (x, ids, weights, *(packed_by_pytorch(each, 32, None) for each in (up, down)))
    out = layer.dynamic_4bit_int_moe(*(each.cuda() for each in given), K, INNER, 32, False, 0)
    assert_mixed(out.cpu(), x, ids, weights, up, down, on_gpu=True)


def test_compiles():
    def block(x, w1, w2, weights, ids, four_bits):
        out = torch.empty_like(x)
        layer.cpu_fused_moe(out, x, w1, w2, None, None, weights, ids, False, "gelu", "vec")
        halves = four_bits[:, : 2 * INNER * 129], four_bits[:, -K * 65 :]
        return [
            out,
            layer.fused_experts_cpu(x, w1, w2, weights, ids, False, 0, *[None] * 9, False),
            layer.dynamic_4bit_int_moe(x, ids, weights, *halves, K, INNER, -1, False, 0),
        ]

    (up, down), (ids, weights) = projections("rows.float"), routing()
    x, four_bits = torch.randn(M, K).bfloat16(), torch.randint(256, (E, 40000)).float()
    adapters.check_compiles(block, x, up["codes"], down["codes"], weights, ids, four_bits)


def test_bad_arguments():
    x, (ids, weights), one = torch.ones(M, 32), routing(), torch.ones(1)
    w1, w2, flat = torch.ones(E, 64, 32), torch.ones(E, 32, 32), torch.ones(E, 64 * 17)

    def fused(method, dtype=x.dtype, scale=None, block_size=None):
        tables = (scale, scale, None, None, block_size, *[None] * 4, False)
        layer.fused_experts_cpu(x, w1.to(dtype), w2.to(dtype), weights, ids, True, method, *tables)

    def dynamic(group_size=-1, kind=0):
        layer.dynamic_4bit_int_moe(x, ids, weights, flat, flat, 32, 32, group_size, False, kind)

    def plain(ids=ids, act="silu", isa="vec"):
        layer.cpu_fused_moe(x, x, w1, w2, None, None, weights, ids, False, act, isa)

    for message, call in {
        "`moe_comp_method` must be one of 0, 1, 2, 3, 4, got 5": lambda: fused(5),
        "`block_size` must be None but for fp8": lambda: fused(0, block_size=[32, 32]),
        "`block_size` must be two positive sizes, got None": lambda: fused(2, E4M3, one),
        "`w1_scale` and `w2_scale` must come with": lambda: fused(4, torch.uint8),
        "`w1_scale` must have 256 elements": lambda: fused(1, torch.int8, one),
        "`is_vnni` must be true": lambda: fused(3, torch.uint8, one),
        "`group_size` must be -1 or divide": lambda: dynamic(24),
        "`activation_kind` must be one of 0, 1, 2": lambda: dynamic(kind=3),
        "`w2_packed` must have 544 values for each expert, or 576 with a bias": dynamic,
        "`ids` must be below 4": lambda: plain(ids + E),
        "`act` must be one of silu, gelu, gelu_tanh, swigluoai": lambda: plain(act="relu"),
        "`isa` must be one of": lambda: plain(isa="sse"),
    }.items():
        with refused(message, x):
            call()
    with refused("`w1` must be torch.int8, got torch.float32", x, error=TypeError):
        fused(1)
