"""Arguments for `quantized_linear`, and the check of its result against float64."""

import math

import pytest
import torch
from hypothesis import strategies as st

import references
from harness import FLOATS, assert_rounded
from quantized import E4M3, SCALED_KINDS, has_zeros, random_scales
from tilewright import ops

FLOAT_INPUTS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_SCALINGS = ("tensor", "token", "group")


def inputs_of(kind):
    """The kinds of x that a kind of weight takes."""
    dtype = "e4m3" if kind.endswith("e4m3") else "int8"
    only_floats = kind.startswith("aqlm") or kind.endswith("float")
    quantized = [] if only_floats else [f"{dtype}_{each}" for each in _SCALINGS]
    return [*FLOAT_INPUTS, *quantized]


def skip_f32_on_a_gpu(memory, x_kind):
    if memory.on_gpu and x_kind == "f32":
        pytest.skip("a GPU takes no f32 x")


def random_input(x_kind, rows, depth, group_size=32):
    """The arguments `x` and `x_scales`, and `x_group_size` if the last group is shorter."""
    if x_kind in FLOAT_INPUTS:
        return {"x": torch.randn(rows, depth).to(FLOAT_INPUTS[x_kind])}
    dtype, scaling = x_kind.split("_")
    if dtype == "int8":
        x = torch.randint(-128, 128, (rows, depth), dtype=torch.int8)
    else:
        x = references.to_fp8(64 * torch.randn(rows, depth), E4M3)
    groups = math.ceil(depth / group_size)
    shape = {"tensor": (1,), "token": (rows, 1), "group": (rows, groups)}[scaling]
    given = {"x": x, "x_scales": random_scales(shape, torch.float32, 2**-5)}
    return given | (
        {"x_group_size": group_size} if scaling == "group" and depth % group_size else {}
    )


def _scale_of_each_input(x_scales, depth, group_size):
    groups = x_scales.shape[1] if x_scales.ndim == 2 else 1
    group = torch.arange(depth) // (group_size or depth // groups)
    return x_scales.double().reshape(-1, groups)[:, group]


def slack_of_sums(x, x_dtype, x_is_grouped, weight, on_gpu):
    """What docs/weights.md lets each sum be off by, for the float64 `x`."""
    terms = (x.abs() @ weight.magnitude.T).amax(-1, keepdim=True)
    # Tensor cores keep about 14 bits of a short sum of fp8 products.
    slack = terms * (2**-12 if on_gpu and x_dtype is E4M3 else 1e-6)
    dtype = torch.bfloat16 if x_dtype is E4M3 else x_dtype
    if dtype not in (torch.bfloat16, torch.float16):
        return slack
    rounds_weight = weight.may_round and (weight.exact.to(dtype) != weight.exact).any().item()
    roundings = rounds_weight * (3 if on_gpu else 1) + (x_dtype is E4M3 and x_is_grouped)
    if not roundings:
        return slack
    # These errors are independent of x's signs, so they add up as squares, and this is over seven
    # standard deviations. A GPU's rounded scale counts twice, since a whole group shares it.
    info = torch.finfo(dtype)
    spread = (x.square() @ weight.magnitude.clamp(min=info.tiny).square().T).sqrt()
    return slack + 3.5 * math.sqrt(roundings) * info.eps / 2 * spread


def assert_product(
    out,
    weight,
    x,
    x_scales=None,
    *,
    on_gpu,
    x_group_size=0,
    product_scale=1.0,
    row_weights=None,
    **epilogue,
):
    inputs = product_scale * references.exact(x).flatten(0, -2)
    if x_scales is not None:
        inputs *= _scale_of_each_input(x_scales, x.shape[-1], x_group_size)
    if "order" in weight.arguments:
        inputs = inputs[:, weight["order"]]
    x_is_grouped = x_scales is not None and x_scales.shape[1:].numel() > 1
    slack = slack_of_sums(inputs, x.dtype, x_is_grouped, weight, on_gpu)
    residual, residual_scale = epilogue.pop("residual", None), epilogue.pop("residual_scale", 1.0)
    if (
        epilogue or residual is not None
    ):  # An activation is at most 1.2 steep, and a gate multiplies by its partner.
        sums = references.linear(inputs, weight.exact, epilogue.get("bias"))
        gain = 2 * sums.abs().amax(-1, keepdim=True) + 4 if epilogue.get("gate") else 1.2
        slack = (slack.amax(-1, keepdim=True) + 2e-6) * gain
    exact = references.linear(inputs, weight.exact, **epilogue)
    if row_weights is not None:
        exact, slack = exact * row_weights[:, None], slack * row_weights[:, None].abs()
    if residual is not None:
        exact += residual_scale * references.exact(residual).flatten(0, -2)
    largest = torch.finfo(out.dtype).max  # Beyond it, the right result is infinite.
    assert_rounded(
        out.flatten(0, -2).clamp(-largest, largest), exact.clamp(-largest, largest), slack
    )


def assert_product_of_int8_x(out, weight, x, group_size, **epilogue):
    """For an adapter that rounds each group of x to int8, in steps of its amax / 127."""
    groups = x.float().unflatten(1, (-1, group_size))
    steps = groups.abs().amax(2, keepdim=True) / 127
    codes = (groups / steps).nan_to_num(0).round().to(torch.int8).flatten(1)
    assert_product(out, weight, codes, steps.squeeze(2), on_gpu=False, **epilogue)


def multiply(memory, weight, x, out_dtype=torch.float32, **options):
    width = len(weight.exact) // (2 if "gate" in options else 1)
    out = memory.poisoned((*x.shape[:-1], width), out_dtype)
    ops.quantized_linear(out, x, **weight.arguments, **options)
    return out


def check(memory, weight, x, out_dtype=torch.float32, **options):
    """An f32 result hides nothing behind its own rounding."""
    out = multiply(memory, weight, x, out_dtype, **options)
    assert_product(out, weight, x, on_gpu=memory.on_gpu, **options)


def check_rows(memory, weight, x_kind, row_counts, x_group_size=32):
    """With every tensor guarded, and results in f32 and in 16 bits by turns."""
    weight = weight.changed(memory.put)
    for index, rows in enumerate(row_counts):
        given = random_input(x_kind, rows, weight.exact.shape[1], x_group_size)
        out_dtype = FLOAT_INPUTS.get(x_kind, torch.bfloat16) if index % 2 else torch.float32
        given |= {name: memory.put(given[name]) for name in given.keys() & {"x", "x_scales"}}
        check(memory, weight, out_dtype=out_dtype, **given)


def check_both_inputs(memory, weight, kind):
    """A float x, and a quantised one if `kind` takes it."""
    for x_kind in inputs_of(kind)[::4]:
        check_rows(memory, weight, x_kind, (1, 5, 40))


def check_dequantized(memory, weight, dtype=torch.float32, transposed=False, margin=0):
    shape = (weight.exact.T if transposed else weight.exact).shape
    out = memory.poisoned((shape[0], shape[1] + margin), dtype)[:, margin:]
    out = out.T if transposed else out
    ops.dequantize_weight(out, **weight.arguments)
    assert_rounded(out, weight.exact, slack=3e-7 * weight.magnitude, roundings=1)


def with_margin(memory, tensor, margin):
    """The same values, in rows that are column slices of a wider, poisoned tensor."""
    wide = memory.poisoned((*tensor.shape[:-1], tensor.shape[-1] + margin), tensor.dtype)
    return wide[..., margin:].copy_(tensor)


def strided(memory, weight):
    """`weight` with each stride that is free changed."""
    weight, format = weight.changed(memory.put), weight.arguments.get("format", "ggml")
    for name in weight.arguments.keys() & {"scales", "zeros", "offsets", "groups", "order"}:
        if weight[name].ndim < 3:
            spaced = with_margin(memory, weight[name].t()[..., None], 1)
            weight.arguments[name] = spaced[..., 0].t()
    for name in weight.arguments.keys() & {"codes", "table"}:
        if format not in ("aqlm", "packed"):
            weight.arguments[name] = with_margin(memory, weight[name], 2 if format == "ggml" else 1)
    return weight


@st.composite
def weight_options(draw, kind):
    options = {"order": draw(st.booleans())}
    if kind not in SCALED_KINDS:
        return options
    options["scales"] = draw(st.sampled_from([*FLOATS, E4M3, torch.uint8]))
    options["group_size"] = draw(st.sampled_from([0, 1, 2, 7, 16, 24, 32, 48, 96, 128]))
    options["global_scale"] = draw(st.sampled_from([None, -0.3]))
    options["groups"] = "sparse" not in kind and draw(st.sampled_from([False, False, True]))
    options["tiles"] = draw(st.booleans())
    if has_zeros(kind):
        options["zeros"] = draw(st.sampled_from([None, 1, torch.uint8, torch.int32]))
        options["offsets"] = draw(st.sampled_from([None, None, *FLOATS]))
    return options
