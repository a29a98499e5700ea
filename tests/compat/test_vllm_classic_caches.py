"""Paged attention, cache upkeep and stepping, as vLLM 0.6.3 spells them."""

import pytest
import torch

import adapters
import references
from harness import FP8S, assert_rounded, assert_same_bits, each_device, is_poison, refused
from tilewright import runtime
from tilewright.compat import vllm_classic as layer

HEADS, KV_HEADS, LENGTHS = 8, 2, [0, 1, 47, 700]
KINDS = {"auto": None, "fp8": FP8S[0], "fp8_e4m3": FP8S[0], "fp8_e5m2": FP8S[1]}
MAPPING = torch.arange(HEADS, dtype=torch.int32) // (HEADS // KV_HEADS)


def stored(x, kind, scale):
    return x if kind == "auto" else references.to_fp8(x, KINDS[kind], scale)


class Decode:
    """A classic cache that `reshape_and_cache` filled. Unused slots hold NaN."""

    def __init__(self, memory, dtype, size, block, kind="auto", scales=(0.5, 0.25)):
        blocks, x = -(-max(LENGTHS) // block), 16 // (dtype.itemsize if kind == "auto" else 1)
        self.memory, self.block, self.kind, self.scales = memory, block, kind, scales
        self.table = torch.randperm(len(LENGTHS) * blocks, dtype=torch.int32).view(-1, blocks)
        self.lengths = torch.tensor(LENGTHS, dtype=torch.int32)
        shapes = [(size // x, block, x), (size, block)]
        self.caches = [
            memory.poisoned(
                (self.table.numel(), KV_HEADS, *shape), dtype if kind == "auto" else torch.uint8
            )
            for shape in shapes
        ]
        fused = memory.random((len(LENGTHS), 3, HEADS, size), dtype)
        self.query, self.out = fused[:, 1], memory.poisoned(fused[:, 1].shape, dtype)
        tokens = torch.randn(2, len(LENGTHS), blocks * block, KV_HEADS, size).to(dtype)
        slots = (self.table[..., None] * block + torch.arange(block)).flatten(1)
        self.live = torch.arange(blocks * block) < self.lengths[:, None]
        slots = slots.where(self.live, -1).flatten()
        layer.reshape_and_cache(*tokens.flatten(1, 2), *self.caches, slots, kind, *scales)
        self.keys, self.values = (
            stored(each, kind, scale).double() * (1 if kind == "auto" else scale)
            for each, scale in zip(tokens, scales, strict=True)
        )
        self.slopes = torch.rand(HEADS) / 50

    def v2_arguments(self):
        scratch = [torch.empty(len(LENGTHS), HEADS, 2) for _ in range(3)]
        sizes = (KV_HEADS, 0.1, self.table, self.lengths, self.block, max(LENGTHS))
        return (
            self.out,
            *scratch,
            self.query,
            *self.caches,
            *sizes,
            self.slopes,
            self.kind,
            *self.scales,
        )

    def verify(self, mapping=MAPPING, kept=True):
        keys, values = self.keys[:, :, mapping], self.values[:, :, mapping]
        distance = torch.arange(keys.shape[1]) - self.lengths[:, None, None] + 1
        logits = 0.1 * torch.einsum("shd,sthd->sht", self.query.double(), keys)
        logits += self.slopes[:, None] * distance
        weights = logits.where(self.live[:, None] & kept, -torch.inf).softmax(2).nan_to_num()
        exact, size = (torch.einsum("sht,sthd->shd", weights, v) for v in (values, values.abs()))
        assert_rounded(self.out, exact, slack=max(torch.finfo(self.out.dtype).eps / 2, 2e-5) * size)


@each_device
@pytest.mark.parametrize(
    ("dtype", "size", "block", "kind"),
    [
        (torch.float16, 64, 8, "auto"),
        (torch.bfloat16, 80, 16, "fp8"),
        (torch.float16, 96, 32, "fp8_e5m2"),
        (torch.bfloat16, 112, 8, "fp8_e4m3"),
        (torch.bfloat16, 120, 32, "auto"),
        (torch.float32, 128, 16, "auto"),
        (torch.float16, 192, 16, "auto"),
        (torch.float32, 256, 8, "fp8"),
    ],
    ids=str,
)
def test_v2_and_rocm(anywhere, dtype, size, block, kind):
    decode = Decode(anywhere, dtype, size, block, kind)
    for function in (layer.paged_attention_v2, layer.paged_attention_rocm):
        decode.out.fill_(torch.nan)
        assert function(*decode.v2_arguments()) is None
        decode.verify()


@each_device
@pytest.mark.parametrize("kind", [None, "fp8"])
def test_v1_takes_a_count_of_heads_or_any_mapping(anywhere, kind):
    decode = Decode(anywhere, torch.bfloat16, 128, 16, kind or "auto", (1.0, 1.0))
    rest = (0.1, decode.table, decode.lengths, 16, max(LENGTHS), decode.slopes, kind)
    for given, meant in [(KV_HEADS, MAPPING), (MAPPING, MAPPING), (MAPPING.roll(1),) * 2]:
        decode.out.fill_(torch.nan)
        layer.paged_attention_v1(decode.out, decode.query, *decode.caches, given, *rest)
        decode.verify(meant)


@each_device
@pytest.mark.parametrize(
    ("rank", "local", "stride", "block", "step"),
    [(0, 2, 4, 64, 0), (1, 1, 5, 16, 1), (3, 0, 8, 32, -1), (0, 0, 1, 64, 2)],
)
def test_block_sparsity(anywhere, rank, local, stride, block, step):
    decode = Decode(anywhere, torch.float16, 64, 16)
    layer.paged_attention_v2(*decode.v2_arguments(), rank, local, stride, block, step)
    heads = rank * HEADS + torch.arange(HEADS) if step >= 0 else rank * KV_HEADS + MAPPING
    blocks = torch.arange(decode.live.shape[1]) // block
    is_local = blocks > (decode.lengths[:, None, None] - 1) // block - local
    decode.verify(kept=is_local | ((blocks + heads[:, None] * abs(step) + 1) % stride == 0))


def test_attention_refuses_sizes_that_are_not_the_caches(cpu):
    decode = Decode(cpu, torch.float16, 64, 16)
    for index, value, message in [
        (7, 4, "KV heads must be the cache's 2, got 4"),
        (11, 8, "`block_size` must be the cache's 16, got 8"),
        (10, decode.lengths[:2], r"`seq_lens` must have shape \[4\]"),
        (5, decode.caches[1], "`key_cache` must have 5 dimensions"),
        (14, "int4", "`kv_cache_dtype` must be one of"),
        (14, "fp8", "`key_cache` must be torch.uint8 or"),
    ]:
        arguments = list(decode.v2_arguments())
        arguments[index] = value
        with refused(
            f"^paged_attention_v2: .*{message}", decode.out, error=(ValueError, TypeError)
        ):
            layer.paged_attention_v2(*arguments)


@each_device
@pytest.mark.parametrize("kind", ["auto", "fp8_e5m2", "int8"])
@pytest.mark.parametrize("form", ["flash", "NHD", "HND", "STD"])
def test_writing_in_each_format(anywhere, form, kind):
    dtype = {"auto": torch.float16, "fp8_e5m2": torch.uint8, "int8": torch.int8}[kind]
    both = anywhere.poisoned((3, 2, 2 * 8 * 32), dtype)  # As slices of [blocks, 2, ...].
    keys, values = both.unflatten(2, (2, 8, 32) if form == "HND" else (8, 2, 32)).unbind(1)
    by_slot = [each.transpose(1, 2) if form == "HND" else each for each in (keys, values)]
    if form == "STD":
        keys, values = keys.view(3, 2, -1, 8, 16 // dtype.itemsize), values.view(3, 2, 32, 8)
        by_slot = [keys.permute(0, 3, 1, 2, 4), values.permute(0, 3, 1, 2)]
    tokens, slots = (
        anywhere.random((3, 2, 2, 32), torch.float16).unbind(1),
        torch.tensor([21, -1, 2]),
    )
    steps = anywhere.poisoned((2, 3, 2, 8), torch.float32)
    arguments = (*tokens, keys, values, slots, "auto" if kind == "int8" else kind, 0.5, 0.25)
    if form == "flash" and kind != "int8":
        layer.reshape_and_cache_flash(*arguments)
    else:
        scales = steps if kind == "int8" else ()
        layer.reshape_and_cache_flashinfer(*arguments, form.replace("flash", "NHD"), *scales)
    for cache, x, scale, step in zip(by_slot, tokens, (0.5, 0.25), steps, strict=True):
        if kind == "int8":
            expected, wanted_step = references.int8_rows(x[::2])
            assert_same_bits(step[[2, 0], :, [5, 2]], wanted_step)
        else:
            expected = stored(x[::2], kind, scale)
        assert_same_bits(cache[[2, 0], [5, 2]].flatten(2), expected)
    assert is_poison(both[1])


@each_device
def test_copy_blocks_and_swap_blocks(anywhere):
    keys = [anywhere.random((6, 2, 4, 16, 8), torch.float16) for _ in range(3)]
    values = [anywhere.random((6, 2, 32, 16), torch.float16) for _ in range(3)]
    expected = [cache[[0, 0, 2, 4, 4, 0]] for cache in keys + values]
    assert layer.copy_blocks(keys, values, torch.tensor([[0, 1], [4, 3], [0, 5]])) is None
    assert layer.swap_blocks(keys[0], keys[1], torch.tensor([[2, 0]])) is None
    expected[1][0] = expected[0][2]
    for cache, wanted in zip(keys + values, expected, strict=True):
        assert_same_bits(cache, wanted)
    with refused("`value_caches` must have 3 layers like `key_caches`, got 2"):
        layer.copy_blocks(keys, values[:2], torch.tensor([[0, 1]]))


def step_arguments():
    tokens, positions, slots = torch.full((3, 3), 99)
    table, lengths = torch.arange(10, 19).view(3, 3).int(), torch.tensor([8, 3, 1]).int()
    return 3, 2, 4, tokens, torch.tensor([[7], [6]]), positions, lengths, slots, table


def stepped(arguments):
    return [arguments[index].tolist() for index in (3, 5, 6, 7)]


@each_device
@pytest.mark.usefixtures("anywhere")
def test_advance_step():
    layer.advance_step_flashattn(*(arguments := step_arguments()))
    assert stepped(arguments) == [[7, 6, 0], [8, 3, 0], [9, 4, 1], [48, 55, -1]]

    lists = torch.full((4, 5), 99, dtype=torch.int32)
    layer.advance_step_flashinfer(*(arguments := step_arguments()), *lists)
    assert stepped(arguments) == [[7, 6, 99], [8, 3, 99], [9, 4, 1], [48, 55, 99]]
    indices, indptr, last_page_len, bound = lists.tolist()
    assert (indices, indptr) == ([10, 11, 12, 13, 99], [0, 3, 4, 4, 99])
    assert (last_page_len, bound) == ([1, 4, 99, 99, 99], [3, 1, 99, 99, 99])

    with refused(r"advance_step_flashattn: `input_tokens` must have shape \[4\]"):
        layer.advance_step_flashattn(4, *arguments[1:])


def test_compiles():
    def step(key, keys, values, slots, pairs, table, lengths):
        layer.reshape_and_cache(key, key, keys, values, slots, "auto", 1.0, 1.0)
        layer.copy_blocks([keys], [values], pairs)
        out = torch.empty_like(key)
        layer.paged_attention_v1(out, key, keys, values, 1, 0.3, table, lengths, 8, 8)
        return [out]

    caches = (torch.randn(2, 1, 4, 8, 4), torch.randn(2, 1, 16, 8))
    numbers = map(torch.tensor, ([3], [[0, 1]], [[1]], [5]))
    adapters.check_compiles(step, torch.randn(1, 1, 16), *caches, *numbers)


@pytest.mark.skipif(not runtime.cuda_obstacle(), reason="there is a GPU")
def test_device_attributes_need_a_gpu():
    with pytest.raises((RuntimeError, ValueError), match=r"CUDA|GPU"):
        layer.get_max_shared_memory_per_block_device_attribute(0)
