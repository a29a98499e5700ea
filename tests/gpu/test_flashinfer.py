"""FlashInfer's entry points at serving sizes, over a cache of 2^31 bytes."""

import pytest
import torch

from harness import assert_same_bits
from tilewright.compat import flashinfer
from trtllm import BF16, CASES, Case, Problem

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_the_reference(case):
    Problem(case, "cuda", 32768, 1024, 4096).check()


def test_a_captured_run_follows_later_plans():
    case = Case(False, (BF16, BF16, BF16), 4, 40, -1, False)
    first, second = (Problem(case, "cuda", 64, 1, earlier) for earlier in (100, 900))
    buffers = [torch.empty(size, dtype=torch.int32, device="cuda") for size in (5, 5, 400, 4)]
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(first.workspace, "HND", True, *buffers)
    first.planned(wrapper)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = wrapper.run(second.query, second.cache)
    second.planned(wrapper)
    graph.replay()
    assert_same_bits(out, second.by_trtllm())
