import pytest
import torch

from harness import assert_same_bits, refused
from tilewright import ops


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_gather_columns(anywhere, dtype, index_dtype):
    for leading, width, count in [((), 1, 3), ((7,), 300, 300), ((3, 6), 5000, 1001)]:
        x = anywhere.sliced((*leading, width), dtype).copy_(torch.randn(*leading, width) * 30)
        columns = torch.randint(width, (2 * count,), dtype=index_dtype)[::2]
        out = anywhere.poisoned((*leading, count), dtype)
        ops.gather_columns(out, x, columns)
        assert_same_bits(out, x[..., columns])


def test_bad_arguments():
    x, out = torch.randn(2, 3), torch.zeros(2, 2)
    for column in (-1, 3):
        with refused(f"`columns` must be 0 or more and below 3, got {column} at index 1", out):
            ops.gather_columns(out, x, torch.tensor([0, column]))
    with refused(r"`out` must have shape \[2, 1\], got \[2, 2\]", out):
        ops.gather_columns(out, x, torch.tensor([0]))
    with refused("`out` must not overlap `x`", x):
        ops.gather_columns(x, x, torch.tensor([0, 2, 1]))
