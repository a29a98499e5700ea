"""Stacks of random matrices, and the checks of the ops that take them against float64."""

import functools
import itertools
import math

import torch

import references
from harness import assert_rounded, assert_same_bits
from quantized import E4M3, GGML_CODES, SCALED_KINDS, Weight, usual_weight
from quantized_products import assert_product, slack_of_sums
from references import exact
from tilewright import ops

FLOAT_KINDS = ["rows.float", "packed.float", "columns.float"]
STACKED_KINDS = [*FLOAT_KINDS, *(kind for kind in SCALED_KINDS if "sparse" not in kind)]
STACKED_KINDS += [f"ggml.{code}" for code in GGML_CODES]


def float_weight(values, format="rows"):
    codes = values.T.contiguous() if format == "columns" else values.clone()
    if format == "packed":
        ops.pack_weight(codes, values)
    arguments = {"codes": codes, "format": format, "code": "float"}
    return Weight(arguments, exact(values), exact(values).abs(), False)


class Stack:
    def __init__(self, weights):
        self.weights = weights
        self.channels, self.depth = weights[0].exact.shape
        self.arguments = {
            name: torch.stack([each[name] for each in weights]) if torch.is_tensor(value) else value
            for name, value in weights[0].arguments.items()
        }

    def __getitem__(self, name):
        return self.arguments[name]

    def guarded(self, memory):
        tensors = {name: each for name, each in self.arguments.items() if torch.is_tensor(each)}
        return self.arguments | {name: memory.put(each) for name, each in tensors.items()}


def random_stack(kind, matrices, channels, depth, group_size=0, dtype=torch.bfloat16, **options):
    """Of at least this shape. `dtype` is that of float weights."""
    if kind in FLOAT_KINDS:
        values = (torch.randn(matrices, channels, depth) / math.sqrt(depth)).to(dtype)
        return Stack([float_weight(each, kind.split(".")[0]) for each in values])
    return Stack(
        [usual_weight(kind, channels, depth, group_size, **options) for _ in range(matrices)]
    )


@functools.cache
def shared_stack(on_gpu, *description, **options):
    """Packing takes longer than a test. `on_gpu` is in the key, for the "packed" format."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return random_stack(*description, **options)


def matrix_of_each_row(rows, ids=None, ends=None, counts=None, starts=None, stops_at_empty=False):
    """-1 for a row that has none."""
    if ends is None and counts is None:
        return ids.flatten()
    lengths = (ends.diff(prepend=ends.new_zeros(1)) if counts is None else counts).tolist()
    if stops_at_empty:
        lengths = list(itertools.takewhile(lambda length: length > 0, lengths))
    firsts = [0, *itertools.accumulate(lengths)] if starts is None else starts.tolist()
    matrices = torch.full((rows,), -1)
    for segment, (first, length) in enumerate(zip(firsts, lengths, strict=False)):
        matrices[first : first + length] = segment if ids is None else ids[segment]
    return matrices


def row_groupings(matrices, rows):
    """Each way to give rows a matrix, for 3 or more matrices. Some rows get none."""
    cuts = torch.randint(rows + 1, (matrices,)).sort().values
    cuts[1] = cuts[0]
    counts, ids = cuts.diff(prepend=cuts.new_zeros(1)), torch.randint(-1, matrices, (matrices,))
    shuffled = torch.randperm(matrices)
    pairs = torch.stack([ids, counts.roll(-2)], 1).int()
    pairs[-1, 1] = rows + 1  # After the empty one, or in its place.
    pairs[-2, 1] = 0
    return [
        {"ids": torch.randint(-1, matrices, (2 * rows,))[::2]},
        {"ends": cuts},
        {"ends": cuts.int(), "ids": ids},
        {"counts": counts.int()},
        {"counts": counts[shuffled], "starts": (cuts - counts)[shuffled].int(), "ids": ids.int()},
        {"ids": pairs[:, 0], "counts": pairs[:, 1], "stops_at_empty": True},
    ]


def _for_each_row(tensor, rows):
    """A token's row serves each of its routes."""
    flat = tensor.flatten(0, -2)
    return flat[torch.arange(rows) * len(flat) // rows]


def assert_grouped_product(out, before, stack, matrices, x, *, on_gpu, bias=None, **options):
    """`before` is what `out` held, and `matrices` has the matrix of each row."""
    out, before = out.flatten(0, -2), before.flatten(0, -2)
    assert_same_bits(out[matrices < 0], before[matrices < 0])
    by_row = {"x": _for_each_row(x, len(out))}
    for name in options.keys() & {"x_scales", "residual"}:
        if options[name].numel() > 1:
            by_row[name] = _for_each_row(options.pop(name), len(out))
    if "row_weights" in options:
        by_row["row_weights"] = exact(options.pop("row_weights")).flatten()
    for matrix in matrices[matrices >= 0].unique().tolist():
        own = {name: each[matrices == matrix] for name, each in by_row.items()}
        own |= {} if bias is None else {"bias": bias[matrix]}
        weight = stack.weights[matrix]
        assert_product(out[matrices == matrix], weight, on_gpu=on_gpu, **own, **options)


def check_grouped(memory, stack, rows, groups, x, out_dtype=torch.float32, **options):
    width = stack.channels // (2 if "gate" in options else 1)
    out = memory.sliced((rows, width), out_dtype, margin=0 if width % 2 == 0 else 3)
    before = out.clone()
    ops.grouped_linear(out, x, **stack.guarded(memory), **groups, **options)
    matrices = matrix_of_each_row(rows, **groups)
    assert_grouped_product(out, before, stack, matrices, x, on_gpu=memory.on_gpu, **options)


def _spread(errors, weight):
    """Six standard deviations of a product with independent errors of up to these sizes."""
    return 3.5 * (errors.square() @ weight.square().T).sqrt()


def _rounding(values, dtype):
    info = torch.finfo(dtype)
    return info.eps / 2 * values.abs().clamp(min=info.tiny)


def assert_lora_added(out, before, x, shrink, expand, adapters, scale=1.0):
    out, before = out.flatten(0, -2), before.flatten(0, -2)
    assert_same_bits(out[adapters < 0], before[adapters < 0])
    for adapter in adapters[adapters >= 0].unique().tolist():
        own, a, b = adapters == adapter, exact(shrink[adapter]), exact(expand[adapter])
        inputs = scale * exact(_for_each_row(x, len(out))[own])
        inner = inputs @ a.T
        errors = _rounding(inner, x.dtype) + 1e-6 * (inputs.abs() @ a.abs().T)
        slack = _spread(errors, b).minimum(1.01 * errors @ b.abs().T)
        expected = exact(before[own]) + inner @ b.T
        assert_rounded(out[own], expected, slack + 2e-7 * before[own].abs())


def _group_amax(values, group_size):
    groups = values.abs().split(group_size or values.shape[1], 1)
    return torch.cat([each.amax(1, keepdim=True).expand_as(each) for each in groups], 1)


def exact_inputs(tokens, width, x_code, group_size=0, dtype=torch.bfloat16):
    """An x that `x_code` holds exactly, with scales that differ between groups."""
    if x_code == "none":
        return torch.randn(tokens, width).to(dtype)
    largest, size = 127 if x_code == "int8" else 448, group_size or width
    codes = (torch.randn(tokens, width) * largest / 4).clamp(-largest, largest)
    codes[:, ::size] = largest
    codes = codes.round() if x_code == "int8" else codes.to(E4M3).float()
    scales = 2.0 ** torch.randint(-1, 1, (tokens, width))[:, torch.arange(width) // size]
    return (codes * scales / (32 if x_code == "int8" else 128)).to(dtype)


def _activation_errors(sums, slack, activation):
    """How far the activation moves if its operands are off by `slack`."""
    middle = references.activate(sums, **activation)
    channels = torch.arange(sums.shape[1])
    is_up = channels % 2 if activation["gate"] == "interleaved" else channels >= len(channels) // 2
    moves = [
        references.activate(sums + slack * torch.where(is_up.bool(), up, gate), **activation)
        for gate, up in itertools.product((-1, 1), repeat=2)
    ]
    return (torch.stack(moves) - middle).abs().amax(0) + 4e-6 * middle.abs()


def assert_mixed(
    out,
    x,
    ids,
    route_weights,
    up,
    down,
    *,
    on_gpu,
    up_bias=None,
    down_bias=None,
    x_code="none",
    x_group_size=0,
    weighs_inputs=False,
    first_expert=-1,
    residual=None,
    **activation,
):
    """With an `x_code`, x must be `exact_inputs`. Rounding the activation counts as noise."""
    activation = {"activation": "silu", "gate": "halves"} | activation
    code_dtype = {"none": x.dtype, "int8": torch.int8, "e4m3": E4M3}[x_code]
    expected = torch.zeros(out.shape).double() if residual is None else exact(residual).clone()
    slack = 2e-7 * expected.abs()
    factors = torch.ones(ids.shape).double() if route_weights is None else exact(route_weights)
    for expert, (first, second) in enumerate(zip(up.weights, down.weights, strict=True)):
        tokens, slots = (ids == expert + max(first_expert, 0)).nonzero().T
        if len(tokens) == 0:
            continue
        factor = factors[tokens, slots, None]
        inputs = exact(x)[tokens] * (factor if weighs_inputs else 1)
        sums = references.linear(inputs, first.exact, None if up_bias is None else up_bias[expert])
        loose = slack_of_sums(inputs, code_dtype, x_group_size > 0, first, on_gpu) + 2e-7
        hidden = references.activate(sums, **activation)
        errors = _activation_errors(sums, loose, activation) + _rounding(hidden, x.dtype)
        if x_code == "int8":
            errors += _group_amax(hidden, x_group_size) / 254
        elif x_code == "e4m3":
            errors += hidden.abs() / 16 + _group_amax(hidden, x_group_size) / 448 / 1024
        bias = None if down_bias is None else down_bias[expert]
        results = references.linear(hidden, second.exact, bias)
        loose = _spread(errors, second.exact) + 2e-7 * results.abs()
        loose += slack_of_sums(hidden, code_dtype, x_group_size > 0, second, on_gpu)
        factor = torch.ones_like(factor) if weighs_inputs else factor
        expected.index_add_(0, tokens, factor * results)
        slack.index_add_(0, tokens, factor.abs() * loose)
    assert_rounded(out, expected, slack)


def expert_arguments(up, down):
    """From the arguments of the two stacks."""
    named = {name: value for name, value in up.items() if not torch.is_tensor(value)}
    for prefix, arguments in (("up", up), ("down", down)):
        named |= {f"{prefix}_{name}": each for name, each in arguments.items() if name not in named}
    return named


def check_mixed(memory, x, ids, route_weights, up, down, out_dtype=torch.float32, **options):
    out = memory.poisoned(x.shape, out_dtype)
    weights = expert_arguments(up.guarded(memory), down.guarded(memory))
    ops.mix_experts(out, x, ids, route_weights, **weights, **options)
    assert_mixed(out, x, ids, route_weights, up, down, on_gpu=memory.on_gpu, **options)
    return out
