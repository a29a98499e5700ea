import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import references
from harness import assert_same_bits, is_poison, refused, seeds
from tilewright import ops

PLANES = [(448, torch.float8_e4m3fn), (64, torch.bfloat16), (7, torch.uint8)]


def quantized(memory, key, margin=0):
    planes = [memory.poisoned((len(key), n + margin), dtype)[:, margin:] for n, dtype in PLANES]
    ops.quantize_latent(*planes, key)
    return planes


def assert_planes(got, expected):
    for plane, wanted in zip(got, expected, strict=True):
        assert_same_bits(plane, wanted)


def test_exact_for_every_finite_maximum(anywhere):
    largest = torch.arange(0x7F80).to(torch.int16).view(torch.bfloat16)
    tiles = (largest.double()[:, None] * (2 * torch.rand(len(largest), 64) - 1)).bfloat16()
    tiles[range(len(tiles)), torch.randint(64, (len(tiles),))] = largest
    tiles[::2] *= -1
    key = torch.cat([tiles, tiles[:1]]).view(-1, 448)
    key = torch.cat([key, key[:, :64]], 1)
    planes = quantized(anywhere, key)
    assert_planes(planes, references.quantize_latent(key))
    assert [int(each) for each in planes[2].aminmax()] == [92, 247]


def test_nan_and_infinity_spoil_only_their_own_tile(anywhere):
    key = torch.randn(1, 512).bfloat16()
    expected = references.quantize_latent(key)
    key[0, 5], key[0, 70] = torch.nan, torch.inf
    key[0, 448:].view(torch.int16).fill_(-3)  # The rope is copied bit for bit.
    values, _, scales = planes = quantized(anywhere, key)
    assert_same_bits(values[:, 128:], expected[0][:, 128:])
    assert_same_bits(scales[:, 2:], expected[2][:, 2:])
    assert_same_bits(planes[1], key[:, 448:])


@given(
    seed=seeds,
    tokens=st.integers(0, 150),
    page_size=st.sampled_from([1, 2, 3, 64, 256]),
    margin=st.sampled_from([0, 1, 16]),
    padded=st.booleans(),
)
def test_both_ways_into_pages(anywhere, seed, tokens, page_size, margin, padded):
    torch.manual_seed(seed)
    key = anywhere.sliced((tokens, 512), torch.bfloat16, margin)
    key *= 10 ** torch.randn(tokens, 1).mul(4)
    stride = -(-584 * page_size // 576) * 576 if padded else 584 * page_size
    shape = (tokens // page_size + 2, stride)
    slots = (torch.randperm(shape[0] * page_size)[:tokens] - 2).int()
    planes = quantized(anywhere, key, margin)
    assert_planes(planes, references.quantize_latent(key))

    expected, stored, written = (anywhere.poisoned(shape, torch.uint8) for _ in range(3))
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            page, offset = expected[slot // page_size], slot % page_size
            values, rope, scales = (plane[token].clone().view(torch.uint8) for plane in planes)
            page[576 * offset :][:576] = torch.cat([values, rope])
            page[576 * page_size + 8 * offset :][:7] = scales
    ops.store_latent(stored, *planes, slots, page_size)
    ops.write_latent_cache(written, key, slots, page_size)
    assert_planes([stored, written], [expected, expected])


def test_bad_arguments(cpu):
    cache, key = cpu.poisoned((3, 1728), torch.uint8), torch.randn(2, 512).bfloat16()
    slots = torch.tensor([0, 5])
    with refused("write_latent_cache: `slots` must be below 6, got 6 at index 1"):
        ops.write_latent_cache(cache, key, slots + 1, 2)
    for page_size in (0, 3):
        with refused(f"`page_size` must be 1 to 2, which a row .* can hold, got {page_size}"):
            ops.write_latent_cache(cache, key, slots, page_size)
    with refused(r"`key` must have shape \[any, 512\], got \[2, 448\]"):
        ops.write_latent_cache(cache, key[:, :448], slots, 2)
    with pytest.raises(TypeError, match="`key` must be bfloat16, got float32"):
        ops.write_latent_cache(cache, key.float(), slots, 2)
    assert is_poison(cache)
