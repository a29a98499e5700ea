"""Pages that move between the host and a GPU, or whose numbers are on the host."""

import pytest
import torch

from harness import refused
from quantized import random_bytes
from tilewright import ops
from tilewright.compat import vllm_ascend, vllm_classic

pytestmark = pytest.mark.usefixtures("gpu")

PLACES = {"gpu": torch.Tensor.cuda, "pinned": torch.Tensor.pin_memory, "pageable": torch.clone}
ROUTES = [("gpu", "gpu"), ("gpu", "pinned"), ("pinned", "gpu")]
each_route = pytest.mark.parametrize(
    "route", [*ROUTES, ("gpu", "pageable"), ("pageable", "gpu")], ids="-".join
)


@each_route
@pytest.mark.parametrize(("layers", "size", "spacing"), [(1, 32768, 1), (3, 1001, 2), (170, 16, 1)])
def test_pages_arrive_in_the_order_of_the_pairs(route, layers, size, spacing):
    before = [random_bytes(layers, 900, spacing, size) for _ in route]
    source, target = (PLACES[place](each) for place, each in zip(route, before, strict=True))
    pairs = torch.cat([torch.randint(900, (1200, 2)), torch.arange(40).view(2, 20).T])
    ops.copy_pages(target[:, :, 0].unbind(), pairs, sources=source[:, :, 0].unbind())
    for origin, destination in pairs.tolist():
        before[1][:, destination, 0] = before[0][:, origin, 0]
    torch.cuda.synchronize()
    assert torch.equal(target.cpu(), before[1])


@each_route
def test_pages_of_megabytes(route):
    source, target = (PLACES[place](random_bytes(3, 3 << 19)) for place in route)
    ops.copy_pages([target], torch.tensor([[2, 0], [0, 1], [1, 2]]), sources=[source])
    torch.cuda.synchronize()
    assert torch.equal(target.cpu(), source.cpu().roll(1, 0))


@pytest.mark.parametrize("route", ROUTES, ids="-".join)
@pytest.mark.parametrize(
    "swap", [vllm_classic.swap_blocks, vllm_ascend.swap_blocks], ids=["classic", "ascend"]
)
def test_a_swap_waits_its_turn_on_the_stream_and_keeps_its_own_pairs(route, swap):
    source, target = (PLACES[place](torch.zeros(4, 64)) for place in route)
    ones, pairs, side = (
        torch.ones(4, 64, device="cuda"),
        torch.tensor([[0, 2]]),
        torch.cuda.Stream(),
    )
    swap(source, target, pairs)  # A first call loads the kernel, and may wait.
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        source.copy_(ones, non_blocking=True)
        swap(source, target, pairs)
    pairs.fill_(1)
    assert not side.query(), "the call waited for the GPU"
    side.synchronize()
    assert target.sum(1).tolist() == [0, 0, 64, 0]


def test_page_numbers_on_the_host_are_checked_first():
    cache, host = torch.arange(24.0, device="cuda").view(4, 6), torch.zeros(4, 6)
    with refused("`pairs` must be 0 or more and below 4, got 4", cache):
        ops.copy_pages([cache], torch.tensor([[0, 1], [4, 2]]), sources=[host])
    with refused("`pairs` must be on the host, or on the device of every cache", cache):
        ops.copy_pages([cache], torch.tensor([[0, 1]]).cuda(), sources=[host])
    with refused(r"`caches\[1\]` must be on the device of `caches\[0\]`", cache):
        ops.transpose_pages([cache, host], torch.tensor([0]), 2, 3)
    ops.transpose_pages([cache], torch.tensor([1]), 2, 3)
    assert cache[1].tolist() == [6, 9, 7, 10, 8, 11]


def test_device_attributes():
    properties = torch.cuda.get_device_properties(0)
    assert vllm_classic.get_device_attribute(16, -1) == properties.multi_processor_count
    shared = vllm_classic.get_max_shared_memory_per_block_device_attribute(0)
    assert shared == properties.shared_memory_per_block_optin
    with refused("`attribute` must be a cudaDeviceAttr, got 9999"):
        vllm_classic.get_device_attribute(9999, 0)
    with refused("`device` must be a GPU's index, got 99"):
        vllm_classic.get_device_attribute(16, 99)


def test_a_weak_reference_on_a_gpu():
    x = torch.ones(1 << 20, device="cuda")
    weak, held = vllm_ascend.weak_ref_tensor(x[5:]), torch.cuda.memory_allocated()
    assert (weak.data_ptr(), weak.device, weak.sum()) == (x[5:].data_ptr(), x.device, len(x) - 5)
    del x
    assert torch.cuda.memory_allocated() <= held - (4 << 20)
