import pytest
import torch

import adapters
import references
from harness import Memory, assert_rounded, each_float, is_poison, refused
from paged import Batch
from tilewright.compat import vllm_cpu as layer

ACTIVATIONS = adapters.ACTIVATIONS | {"gelu_tanh": ("gelu_tanh", "none")}
ISA_HINTS = ["amx", "vec", "vec16", "neon", "vxe", "rvv", "vsx"]
CACHE_KINDS = {
    "auto": None,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
# Decode, prefill, chunked prefill, and more queries than keys, as in cross attention.
LENGTHS = [(1, 130), (20, 20), (7, 61), (5, 3)]


@each_float
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(cpu, dtype, name):
    adapters.check_activation(cpu, getattr(layer, name), dtype, *ACTIVATIONS[name])


def test_activation_lut_bf16_is_the_exact_gelu(cpu):
    x = torch.linspace(-5, 5, 1000).bfloat16()
    out = cpu.poisoned(x.shape, x.dtype)
    layer.activation_lut_bf16(out, x, "gelu")
    assert_rounded(out, references.activate(x, "gelu"), slack=1e-6, roundings=1.5)
    with refused("activation_lut_bf16: `activation` must be gelu, got 'silu'", out):
        layer.activation_lut_bf16(out, x, "silu")
    with refused("`input` must be bfloat16, got torch.float16", error=TypeError):
        layer.activation_lut_bf16(out.half(), x.half(), "gelu")


@each_float
def test_norms_with_and_without_a_weight(cpu, dtype):
    for weight in (None, cpu.random((50,), dtype)):
        adapters.check_rms_norm(cpu, layer.rms_norm, dtype, weight)
        adapters.check_fused_add_rms_norm(cpu, layer.fused_add_rms_norm, dtype, weight)


@pytest.mark.parametrize("is_neox", [True, False], ids=["neox", "gptj"])
@pytest.mark.parametrize("shapes", adapters.TOKEN_SHAPES, ids=str)
def test_rotary_embedding(cpu, is_neox, shapes):
    arguments = (cpu, layer.rotary_embedding, torch.bfloat16, shapes, is_neox)
    adapters.check_rotary(*arguments)
    adapters.check_rotary(*arguments, 5, True, channel_offset=5, inverse=True)


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("with_key", [False, True])
def test_rotary_embedding_of_split_heads_with_an_f32_table(cpu, heads, with_key):
    query, key = cpu.sliced((4, heads, 16), torch.float16), cpu.random((4, 16), torch.float16)
    positions, cos_sin = torch.tensor([3, 0, 8, 3]), torch.randn(9, 16)
    expected = references.rotary(query, positions, cos_sin)
    layer.rotary_embedding(positions, query, key if with_key else None, 16, cos_sin, True)
    assert_rounded(query, expected, slack=2e-6)


class Step:
    """The requests of a `Batch`, in a cache that is allocated and filled as vLLM does it."""

    def __init__(self, memory, dtype=torch.bfloat16, kind="auto", hint="amx", block_size=48):
        self.batch = batch = Batch(
            memory, LENGTHS, (9, 3), (80, 80), block_size, dtype, CACHE_KINDS[kind]
        )
        shape = (len(batch.caches[0]), 3, 2 * block_size, 80)
        self.cache = memory.poisoned(shape, dtype if kind == "auto" else torch.uint8)
        self.encoding = (0.5, 0.3, kind)  # `Batch` uses these scales for fp8; "auto" ignores them.

        # Two padding tokens come last, and the mapping leaves their slots at -1.
        positions = torch.cat([torch.arange(keys) for _, keys in LENGTHS])
        starts = torch.tensor([0, *batch.key_counts]).cumsum(0).int()
        self.slots = memory.poisoned((len(positions) + 2,), torch.int64)
        layer.compute_slot_mapping_kernel_impl(
            starts, positions, batch.page_table, self.slots, block_size
        )
        fused = memory.poisoned((len(self.slots), 6, 80), dtype)
        fused[:-2] = torch.cat([torch.cat(batch.keys), torch.cat(batch.values)], 1)
        self.sources = fused.chunk(2, 1)
        layer.cpu_attn_reshape_and_cache(
            *self.sources, *self.cache.chunk(2, 2), self.slots, hint, *self.encoding
        )
        # Its window and causal flag are not attention's, which alone decide the result.
        self.metadata = layer.get_scheduler_metadata(
            4, 9, 3, 80, batch.key_counts, dtype, batch.query_starts, False, 2, hint, True, None
        )
        self.out = memory.poisoned(batch.query.shape, dtype)

    def attend(
        self, causal=True, window=-1, soft_cap=0.0, alibi_slopes=None, sinks=None, causal_flags=None
    ):
        batch = self.batch
        layer.cpu_attention_with_kv_cache(
            batch.query,
            *self.cache.chunk(2, 2),
            self.out,
            batch.query_starts,
            batch.key_counts,
            0.2,
            causal,
            alibi_slopes,
            window,
            batch.page_table,
            soft_cap,
            self.metadata,
            sinks,
            causal_flags,
            *self.encoding,
        )

    def check(self, **options):
        self.attend(**options)
        self.batch.verify(self.out, scale=0.2, **options)


def test_slot_mapping_leaves_the_padding_alone(cpu):
    step = Step(cpu)
    assert torch.equal(step.slots[:-2], torch.cat([step.batch.slots(i) for i in range(4)]))
    assert is_poison(step.slots[-2:])


@each_float
@pytest.mark.parametrize("kind", CACHE_KINDS)
def test_attention_over_each_kind_of_cache(cpu, dtype, kind):
    Step(cpu, dtype, kind).check()


def test_attention_options_with_one_plan_for_all(cpu):
    step, flags = Step(cpu, torch.float16, block_size=16), torch.tensor([1, 0, 1, 0])
    step.check(causal=False)
    step.check(window=1)
    step.check(window=9)
    step.check(window=4, causal=False)
    step.check(soft_cap=1.5, alibi_slopes=torch.rand(9) / 4, causal=False)
    step.check(sinks=torch.randn(9).bfloat16())
    step.check(causal=False, causal_flags=flags.bool())
    step.check(causal=False, causal_flags=flags.int() * 2)


@pytest.mark.parametrize("hint", ISA_HINTS)
def test_every_isa_hint_is_taken_and_none_is_claimed(hint):
    Step(Memory("cpu"), hint=hint).check()
    assert layer.cpu_attn_has_isa(hint) is False


def test_bad_attention_arguments():
    step = Step(Memory("cpu"))
    batch, caches = step.batch, step.cache.chunk(2, 2)

    def write(*rest, slots=step.slots):
        layer.cpu_attn_reshape_and_cache(*step.sources[::-1], *caches, slots, *rest)

    with refused("cpu_attn_reshape_and_cache: `isa` must be one of .*, got 'sse'", step.cache):
        write("sse")
    with refused("`kv_cache_dtype` must be one of auto, .*, got 'int8'", step.cache):
        write("vec", 1.0, 1.0, "int8")
    with refused("kind fp8 must be torch.uint8, got torch.bfloat16", step.cache, error=TypeError):
        write("vec", 1.0, 1.0, "fp8")
    with refused("`slots` must be below 336, got 336", step.cache):
        write("vec", slots=step.slots.where(step.slots >= 0, 336))
    with refused("get_scheduler_metadata: `isa_hint` must be one of .*, got ''"):
        layer.get_scheduler_metadata(
            4, 9, 3, 80, batch.key_counts, torch.half, batch.query_starts, True, -1, "", True, None
        )
    for window in (0, -2):
        with refused(f"`sliding_window_size` must be positive or -1, got {window}", step.out):
            step.attend(window=window)

    step = Step(Memory("cpu"), kind="fp8")
    step.encoding = ()
    with refused("kind auto must be torch.bfloat16, got torch.uint8", step.out, error=TypeError):
        step.attend()
    step.encoding = (0.0, 1.0, "fp8")
    with refused("`key_scale` must be positive and finite, got 0", step.out):
        step.attend()


@each_float
@pytest.mark.parametrize("transposed", [True, False])
def test_a_handler_owns_its_weight_and_serves_any_rows(cpu, dtype, transposed):
    weight, bias = cpu.random((37, 15), dtype), cpu.random((37,), dtype)
    b = weight.clone().T if transposed else weight.T.contiguous()
    handler = layer.create_onednn_mm_handler(b, 32)
    b.fill_(torch.nan)
    for leading, added in [((6,), bias), ((2, 20), None), ((), bias), ((3, 0), None)]:
        c = cpu.poisoned((*leading, 37), dtype)
        a = cpu.sliced((c.numel() // 37, 15), dtype)
        assert layer.onednn_mm(c, a, added, torch.tensor(handler)) is None
        assert_rounded(c, references.linear(a, weight, added).view(c.shape), slack=1e-5)
    layer.release_dnnl_matmul_handler(handler)


def test_a_released_handler_is_refused_and_never_reused():
    stale = layer.create_onednn_mm_handler(torch.ones(4, 3), 1)
    layer.release_dnnl_matmul_handler(stale)
    live = layer.create_onednn_mm_handler(torch.ones(4, 3), 1)
    c, a = torch.zeros(2, 3), torch.ones(2, 4)
    with refused(f"onednn_mm: the handler must be live, got {stale}", c):
        layer.onednn_mm(c, a, None, torch.tensor(stale))
    with refused(f"release_dnnl_matmul_handler: the handler must be live, got {stale}"):
        layer.release_dnnl_matmul_handler(stale)
    with refused(r"must have shape \[1, 3\], got \[2, 3\]", c):
        layer.onednn_mm(c[None], a[:1], None, torch.tensor(live))
    with refused(r"`b` must be a matrix, got \[4\]"):
        layer.create_onednn_mm_handler(a[0], 1)
    layer.release_dnnl_matmul_handler(live)
    assert layer.is_onednn_acl_supported() is False


@each_float
@pytest.mark.parametrize("is_vnni", [True, False])
def test_weight_packed_linear(cpu, dtype, is_vnni):
    experts, x = cpu.random((2, 48, 64), dtype), cpu.sliced((2, 3, 64), dtype)
    weights = layer.convert_weight_packed(experts) if is_vnni else experts.clone()
    assert (weights.shape, weights.dtype) == (experts.shape, dtype)
    # Rewrapping must not lose the packing.
    weight = torch.nn.Parameter(weights[1].clone(), requires_grad=False)
    for bias in (None, torch.randn(48), torch.randn(48).to(dtype)):
        out = layer.weight_packed_linear(x, weight, bias, is_vnni)
        assert out.dtype is dtype
        assert_rounded(out, references.linear(x, experts[1], bias), slack=3e-5)


def test_bad_packed_weights():
    x = torch.randn(2, 32).bfloat16()
    with refused("`weight` must be bfloat16, got float16", error=TypeError):
        layer.weight_packed_linear(x, x.half(), None, True)
    with refused(r"`weight` must have shape \[any, 32\], got \[1, 2, 32\]"):
        layer.weight_packed_linear(x, x[None], None, True)
    with refused(r"`weight` must have 2 or more dimensions, got shape \[32\]"):
        layer.convert_weight_packed(x[0])


def test_compiles():
    def block(x, weight, handler, cache, table, starts, positions):
        fused = layer.weight_packed_linear(x, layer.convert_weight_packed(weight), None, True)
        query, key, value = fused.view(5, 3, 1, 16).unbind(1)
        layer.rotary_embedding(positions, query, key, 16, x, True)
        slots, out, caches = torch.empty_like(positions), torch.empty_like(x), cache.chunk(2, 2)
        layer.compute_slot_mapping_kernel_impl(starts, positions, table, slots, 16)
        layer.cpu_attn_reshape_and_cache(key, value, *caches, slots, "vec", 0.5, 2.0, "fp8")
        layer.cpu_attention_with_kv_cache(
            *(query, *caches, out[:, None], starts, starts[1:], 0.25, True, None, -1, table),
            *(0.0, starts, None, None, 0.5, 2.0, "fp8"),
        )
        result = x.new_empty(1, 5, 48)
        layer.onednn_mm(result, out, None, handler)
        return [result]

    x, weight = torch.randn(5, 16), torch.randn(48, 16, requires_grad=True)
    handler = torch.tensor(layer.create_onednn_mm_handler(weight.T, 1))
    cache = torch.zeros(2, 1, 32, 16, dtype=torch.uint8)
    tables = (torch.tensor([[1]]), torch.tensor([0, 5]), torch.arange(5))
    adapters.check_compiles(block, x, weight, handler, cache, *tables)
    layer.release_dnnl_matmul_handler(int(handler))
