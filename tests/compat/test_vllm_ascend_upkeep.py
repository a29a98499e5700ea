import weakref

import pytest
import torch

from harness import assert_same_bits, each_device, is_poison, refused
from tilewright.compat import vllm_ascend as layer


@each_device
def test_swap_blocks(anywhere):
    x, y = anywhere.random((4, 16, 8), torch.bfloat16), anywhere.poisoned((3, 256), torch.uint8)
    assert layer.swap_blocks(x, y, torch.tensor([[3, 0], [1, 2]], dtype=torch.int32)) is None
    assert torch.equal(y[[0, 2]], x[[3, 1]].view(torch.uint8).flatten(1))
    assert is_poison(y[1])


def test_swap_blocks_checks_every_pair_first():
    x, y = torch.ones(4, 8), torch.zeros(3, 8)
    for pair in ([4, 0], [0, 3]):
        with refused("`pairs` must be 0 or more and below", y):
            layer.swap_blocks(x, y, torch.tensor([[0, 0], pair]))


@each_device
@pytest.mark.parametrize("split", [1, 2, 4])
def test_transpose_kv_cache_by_block(anywhere, split):
    caches, ids = anywhere.random((2, 3, 5, 16, 4, 24), torch.float16), torch.tensor([4, 1])
    expected = caches.clone()
    parts = caches[:, :, ids].view(2, 3, 2, split, 16, 4 // split, 24)
    expected[:, :, ids] = torch.cat(parts.unbind(3), 4)
    layer.transpose_kv_cache_by_block(*map(list, caches), ids, 16, 4, 24, split, 3)
    assert_same_bits(caches, expected)
    for sizes, message in [
        ((16, 4, 24, 3, 3), "`splitNum` must divide the 4 heads, got 3"),
        ((16, 4, 24, 2, 2), "`kCache` must have 2 layers, got 3"),
        ((8, 8, 24, 2, 3), r"`kCache` must have blocks of \[8, 8, 24\], got \[16, 4, 24\]"),
    ]:
        with refused(message, caches):
            layer.transpose_kv_cache_by_block(*map(list, caches), ids, *sizes)


@each_device
@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_get_masked_input_and_mask(dtype):
    ids = torch.tensor([[9, 19, 99, 104], [10, 20, 100, 105]], dtype=dtype).T
    masked, mask = layer.get_masked_input_and_mask(ids, 10, 20, 6, 100, 105)
    assert (masked.dtype, mask.dtype) == (dtype, torch.bool)
    assert masked.tolist() == [[0, 0], [9, 0], [0, 16], [20, 0]]
    assert mask.tolist() == [[True, False], [False, True], [True, False], [False, True]]


def test_weak_ref_tensor():
    x = torch.randn(4, 6).half()[1:, 2::2].T
    weak, owner = layer.weak_ref_tensor(x), weakref.ref(x.untyped_storage())
    assert (weak.data_ptr(), weak.stride(), weak.dtype) == (x.data_ptr(), x.stride(), x.dtype)
    assert_same_bits(weak, x.fill_(2))
    del x
    assert owner() is None
