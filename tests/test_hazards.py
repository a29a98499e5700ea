"""Faults that any op could have, tried on every op."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import references
from calls import (
    CONTIGUOUS,
    THREADED_ROWS,
    assert_same_tensors,
    called,
    digest_of_every_op,
    each_op,
    example,
    tensors_of,
)
from harness import assert_rounded, assert_same_bits, run_python, untouched_memory
from tilewright import ops


def spread(tensor):
    """A copy whose last row starts past 2^31 elements, although every stride fits in 32 bits."""
    stride = 2**31 // (len(tensor) - 1) + 64
    rows = untouched_memory((len(tensor), stride), tensor.dtype, sparse=True)
    return rows[:, : tensor[0].numel()].view(tensor.shape).copy_(tensor)


@each_op
@pytest.mark.parametrize("rows", [3, 40])
def test_rows_past_2_to_the_31_elements(cpu, op, rows):
    arguments = example(op, rows)
    for name, tensor in tensors_of(arguments).items():
        if name not in CONTIGUOUS.get(op, ()):
            arguments[name] = spread(tensor)
    assert_same_tensors(called(op, arguments), called(op, example(op, rows)))


def test_the_far_end_of_a_packed_weight_past_2_to_the_31_elements(cpu):
    channels, depth = 2**19 + 64, 4096
    packed = untouched_memory((channels, depth), torch.bfloat16)
    last, x = torch.randn(64, depth).bfloat16(), torch.randn(1, depth).bfloat16()
    ops.pack_weight(packed[-64:], last)  # Whole panels pack alike wherever they lie.

    rows = cpu.poisoned(last.shape, last.dtype)
    ops.gather_packed_rows(rows, packed, torch.arange(channels - 64, channels, dtype=torch.int32))
    assert_same_bits(rows, last)

    out = cpu.poisoned((1, channels), torch.float32)
    ops.linear(out, x, packed, layout="packed")
    assert_rounded(out[:, -64:], references.linear(x, last), slack=2e-3)
    assert (out[:, :-64] == 0).all()


@pytest.mark.parametrize("layout", ["packed", "rows"])
def test_slots_past_2_to_the_31(cpu, layout):
    query, key, value = torch.randn(3, 20, 1, 2).bfloat16()
    starts, count = torch.tensor([0, 20], dtype=torch.int32), torch.tensor([20], dtype=torch.int32)

    def attend(pages):
        caches = [untouched_memory((pages, 1, 16, 2), key.dtype, sparse=True) for _ in range(2)]
        table = torch.tensor([[pages - 1, pages - 2]], dtype=torch.int32)
        slots, out = cpu.poisoned((20,), torch.int64), cpu.poisoned(query.shape, query.dtype)
        ops.map_slots(slots, torch.arange(20, dtype=torch.int32), table, starts, 16)
        assert slots[0] == 16 * (pages - 1)
        ops.write_kv_cache(*caches, key, value, slots, layout=layout)
        ops.paged_attention(out, query, *caches, table, starts, count, layout=layout)
        return torch.cat([out.flatten(), *(cache[-2:].flatten() for cache in caches)])

    assert_same_bits(attend(2**27 + 2), attend(2))


@each_op
def test_zero_rows_change_nothing(anywhere, op):
    assert_same_tensors(called(op, example(op, 0)), example(op, 0))


@each_op
def test_every_argument_may_end_at_an_unmapped_page(cpu, op):
    arguments = example(op)
    arguments |= {name: cpu.put(tensor) for name, tensor in tensors_of(arguments).items()}
    assert_same_tensors(called(op, arguments), called(op, example(op)))


@each_op
def test_two_callers_at_once(cpu, op):
    sizes, rounds = (THREADED_ROWS, THREADED_ROWS - 37), 12
    together = threading.Barrier(len(sizes), timeout=60)

    def copy_of(arguments):
        return arguments | {name: each.clone() for name, each in tensors_of(arguments).items()}

    def keep_calling(calls):
        together.wait()
        return [called(op, arguments) for arguments in calls]

    torch.set_num_threads(3)
    examples = [example(op, rows) for rows in sizes]
    work = [[copy_of(arguments) for _ in range(rounds)] for arguments in examples]
    with ThreadPoolExecutor(len(sizes)) as pool:
        finished = list(pool.map(keep_calling, work))
    for arguments, results in zip(examples, finished, strict=True):
        expected = called(op, arguments)
        for result in results:
            assert_same_tensors(result, expected)


def test_fewer_threads_start_than_were_asked_for():
    source = """
import calls, torch
from tilewright import runtime
torch.set_num_threads(16)
print(runtime.thread_count(), calls.digest_of_every_op())
"""
    assert run_python(source, OMP_THREAD_LIMIT="3") == f"16 {digest_of_every_op()}"
