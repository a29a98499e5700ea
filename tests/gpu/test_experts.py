"""What the expert ops owe an engine: routing that the host never sees, in bounded memory."""

import pytest
import torch

from calls import assert_same_tensors, called, on_gpu
from routes import random_ids
from stacks import assert_mixed, expert_arguments, random_stack, row_groupings
from tilewright import ops, runtime

pytestmark = pytest.mark.usefixtures("gpu")


def expert_layer(kind, experts, width, inner):
    stacks = [random_stack(kind, experts, *shape) for shape in [(2 * inner, width), (width, inner)]]
    return *stacks, on_gpu(expert_arguments(*(each.arguments for each in stacks)))


@pytest.mark.parametrize("kind", ["rows.float", "rows.uint4"])
@pytest.mark.parametrize("tokens", [1, 40, 1500])
def test_a_graph_of_the_layer_follows_new_logits(kind, tokens):
    up, down, weights = expert_layer(kind, 16, 128, 64)
    x, logits = torch.randn(tokens, 128).bfloat16().cuda(), torch.zeros(tokens, 16).cuda()
    out, factors = torch.empty_like(x), torch.empty(tokens, 4).cuda()
    ids = factors.int()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.route_tokens(factors, ids, logits, renormalize=True)
        ops.mix_experts(out, x, ids, factors, **weights)
    for skew in (0, 9, -9):
        logits.copy_(torch.randn(tokens, 16) + skew * torch.arange(16))
        graph.replay()
        assert torch.equal(ids, logits.topk(4).indices)
        assert_mixed(out.cpu(), x.cpu(), ids.cpu(), factors.cpu(), up, down, on_gpu=True)


def grouped_call(op, rows, groups):
    torch.manual_seed(0)
    shapes = {"out": (rows, 64), "x": (rows, 128)}
    shapes |= (
        {"shrink": (4, 16, 128), "expand": (4, 64, 16)}
        if op == "add_lora"
        else {"codes": (4, 64, 128)}
    )
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()} | groups


@pytest.mark.parametrize("op", ["grouped_linear", "add_lora"])
@pytest.mark.parametrize("rows", [6, 700])
def test_a_graph_reads_new_groups(op, rows):
    for first, second in zip(row_groupings(4, rows), row_groupings(4, rows), strict=True):
        arguments, graph = on_gpu(grouped_call(op, rows, first)), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            called(op, arguments)
        for name in second.keys() - {"stops_at_empty"}:
            arguments[name].copy_(second[name])
        graph.replay()
        assert_same_tensors(arguments, called(op, on_gpu(grouped_call(op, rows, second))))


@pytest.mark.parametrize("op", ["grouped_linear", "add_lora"])
@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("ids", {"ids": [0, 1, 2, 3, 2**32, 0]}),
        ("ids", {"ids": [4], "ends": [6]}),
        ("ends", {"ends": [2, 7]}),
        ("ends", {"ends": [4, 2]}),
        ("counts", {"counts": [3, 2**40]}),
        ("counts", {"counts": [-1]}),
        ("starts", {"counts": [2], "starts": [-1]}),
        ("(starts|counts)", {"counts": [2], "starts": [5]}),
    ],
    ids=str,
)
def test_bad_groups_are_reported_and_nothing_strays(gpu, op, name, groups):
    arguments = grouped_call(op, 6, {key: torch.tensor(each) for key, each in groups.items()})
    called(op, {key: gpu.put(tensor) for key, tensor in arguments.items()})
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=f"an earlier call on the GPU .*{op}: .*`{name}`"):
        runtime.check_cuda_faults()


@pytest.mark.parametrize("tokens", [2, 5000])
def test_an_id_past_the_last_expert_is_reported_and_adds_nothing(gpu, tokens):
    up, down, weights = expert_layer("rows.float", 4, 128, 64)
    x, ids = torch.randn(tokens, 128).bfloat16(), random_ids(tokens, 2, 4, dtype=torch.int64)
    ids[-1, 0] = 2**32 + 1
    out = gpu.poisoned(x.shape, x.dtype)
    ops.mix_experts(out, gpu.put(x), gpu.put(ids), **weights)
    assert_mixed(out.cpu(), x, ids, None, up, down, on_gpu=True)
    with pytest.raises(ValueError, match=r"mix_experts: `ids` must be below .*, got 4294967297$"):
        runtime.check_cuda_faults()


def test_scratch_stays_bounded_at_32768_tokens():
    """A row of results for each route would take 1 GiB."""
    up, down, weights = expert_layer("rows.float", 8, 2048, 768)
    x, ids = (
        torch.randn(32768, 2048, device="cuda").bfloat16(),
        random_ids(32768, 8, 8, True).cuda(),
    )
    out = torch.empty_like(x)
    ops.mix_experts(out[:600], x[:600], ids[:600], **weights)  # Loading kernels takes memory too.
    torch.cuda.synchronize()
    free = torch.cuda.mem_get_info()[0]
    with torch.cuda.stream(torch.cuda.Stream()):
        ops.mix_experts(out, x, ids, **weights)
    torch.cuda.synchronize()
    assert free - torch.cuda.mem_get_info()[0] < 640 << 20
    assert_mixed(*(each[::257].cpu() for each in (out, x, ids)), None, up, down, on_gpu=True)


def test_a_matrix_past_2_to_the_31_elements():
    codes = torch.empty(2**13 + 1, 512, 512, dtype=torch.bfloat16, device="cuda")
    codes[-1] = torch.eye(512)
    x = torch.randn(70, 512).bfloat16().cuda()
    ids, out = torch.full((70, 1), 2**13).cuda(), torch.zeros_like(x)
    ops.grouped_linear(out, x, codes, ids=ids)
    assert torch.equal(out, x)
    linear = {"activation": "identity", "gate": "none"}
    ops.mix_experts(out.zero_(), x, ids, up_codes=codes, down_codes=codes, **linear)
    assert torch.equal(out, x)
    ops.add_lora(out, x, codes, codes, ids)
    assert torch.equal(out, 2 * x)


def test_sorting_262144_routes():
    ids = random_ids(32768, 8, 256, skewed=True).abs().cuda()
    order = ids.new_empty(ids.numel())
    ops.sort_routes(order, ids, 256)
    assert torch.equal(order, ids.flatten().argsort(stable=True))
