"""The ways into an op: directly, through `torch.ops` and under `torch.compile`."""

import inspect
import itertools
from typing import get_args

import numpy as np
import pytest
import torch

import references
from calls import OPS, assert_same_tensors, called, each_op, example, passed, tensors_of, written_by
from harness import assert_rounded, assert_same_bits, bits, refused
from tilewright import ops

each_way_in = pytest.mark.parametrize("way", [ops, torch.ops.tilewright], ids=["ops", "torch.ops"])


@each_op
def test_writes_exactly_the_tensors_that_it_declares(op):
    before, after = tensors_of(example(op)), called(op, example(op))
    changed = {name for name in before if not torch.equal(bits(before[name]), bits(after[name]))}
    assert changed == set(written_by(op))


@each_op
def test_torch_ops_gives_the_same_bits(op):
    arguments = example(op)
    assert getattr(torch.ops.tilewright, op)(**passed(op, arguments)) is None
    assert_same_tensors(arguments, called(op, example(op)))


@each_op
def test_torch_ops_has_the_same_parameters_and_defaults(op):
    schema = getattr(torch.ops.tilewright, op).default._schema
    assert [
        (each.name, each.default_value if each.has_default_value() else inspect.Parameter.empty)
        for each in schema.arguments
    ] == [
        (each.name, each.default)
        for each in inspect.signature(getattr(ops, op)).parameters.values()
    ]


@each_op
def test_opcheck(op):
    arguments = example(op)
    if "key_scale" in arguments:  # opcheck cannot compare fp8 tensors.
        arguments |= {name: arguments[name].bfloat16() for name in ("key_cache", "value_cache")}
        arguments |= {"key_scale": 1.0, "value_scale": 1.0}
    checks = ["test_autograd_registration", "test_faketensor"]
    checks += [] if "values" in arguments else ["test_schema", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(
        getattr(torch.ops.tilewright, op).default, (), passed(op, arguments), test_utils=checks
    )


@each_op
def test_compiles_to_one_graph_that_serves_any_number_of_rows(op):
    torch.compiler.reset()
    function = getattr(ops, op)
    compiled = torch.compile(lambda given: function(**given), fullgraph=True, backend="aot_eager")
    for rows, stance in [(5, "default"), (7, "default"), (9, "fail_on_recompile")]:
        arguments = example(op, rows)
        with torch.compiler.set_stance(stance):
            compiled(passed(op, arguments))
        assert_same_tensors(arguments, called(op, example(op, rows)))


def test_inductor_keeps_writes_in_place_and_to_slices_in_order():
    def layer(x, residual, weight, cos_sin, caches, positions):
        ops.rms_norm(x, x, residual=residual, residual_out=residual)
        fused = x.new_empty(len(x), 4 * 16)
        ops.linear(fused, x, weight)
        query, key, value = fused.view(-1, 4, 16).split([2, 1, 1], 1)
        ops.rotary(query, key, positions, cos_sin)
        ops.write_kv_cache(*caches.chunk(2, 2), key, value, positions)
        return fused

    shapes = [(5, 32), (5, 32), (64, 32), (9, 16), (2, 1, 8, 16)]
    eager = [*(torch.randn(shape) for shape in shapes), torch.arange(5) + 2]
    traced = [tensor.clone() for tensor in eager]
    assert_same_bits(torch.compile(layer, fullgraph=True)(*traced), layer(*eager))
    for got, expected in zip(traced, eager, strict=True):
        assert_same_bits(got, expected)


@each_op
def test_each_argument_of_a_wrong_type_is_named(op):
    arguments = example(op)
    tensors = tensors_of(arguments)
    for name, parameter in inspect.signature(getattr(ops, op)).parameters.items():
        takes_tensor = "Tensor" in str(parameter.annotation)
        wrong = [[1], "text", object(), 1.5 if takes_tensor else torch.ones(1)]
        if type(None) not in get_args(parameter.annotation):
            wrong.append(None)
        if name in tensors:
            wrong.append(tensors[name].double())
        error = (
            ValueError if isinstance(parameter.default, str) or name == "activation" else TypeError
        )
        for value in wrong:
            with refused(f"^{op}: `{name}` must be .*, got ", *tensors.values(), error=error):
                called(op, arguments | {name: value})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"window": 2.0}, TypeError, "`window` must be int, got float$"),
        ({"window": 2**63}, ValueError, "`window` must fit in 64 bits"),
        ({"causal": np.True_}, TypeError, "`causal` must be bool, got numpy.bool"),
        ({"layout": "nhd"}, ValueError, "`layout` must be one of rows, packed, got 'nhd'$"),
        ({"layout": torch.eye(2)}, ValueError, "one of rows, packed, got torch.Tensor$"),
    ],
)
def test_bad_scalars(change, error, message):
    arguments = example("paged_attention")
    with refused(message, arguments["out"], error=error):
        called("paged_attention", arguments | change)


def test_any_kind_of_number_serves_as_a_scalar():
    change = {"window": np.int64(45), "soft_cap": 3, "key_scale": np.float32(0.5), "causal": 0}
    op = "paged_attention"
    assert_same_tensors(called(op, example(op) | change), called(op, example(op)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x: x.to("meta"), "be on the CPU or a CUDA device, got meta"),
        (lambda x: x.to_sparse(), "be dense, got torch.sparse_coo"),
        (lambda x: x.view(*[1] * 7, 2, 4), "have at most 8 dimensions, got 9"),
        (lambda x: torch.nested.nested_tensor(list(x)), "be dense, got a nested tensor"),
        (lambda x: x.view(torch.bits16), "be memory that DLPack can share"),
        (lambda x: x.numpy().astype(">f4"), "be memory that DLPack can share"),
        (lambda x: x.T.contiguous().T, "be contiguous in its last dimension"),
        (lambda x: x.numpy()[::-1], "have no negative stride"),
    ],
    ids=["meta", "sparse", "rank_9", "nested", "bits", "big_endian", "transposed", "reversed"],
)
def test_tensors_that_no_kernel_can_read(convert, message):
    out = torch.zeros(2, 4)
    with refused(f"^rms_norm: `x` must {message}", out):
        ops.rms_norm(out, convert(torch.ones(2, 4)))


def test_numpy_arrays_are_written_in_place_unless_they_are_read_only():
    x, out = torch.randn(3, 20), np.zeros((4, 25), np.float32)
    ops.rms_norm(out[1:, 5:], x.numpy())
    assert_rounded(torch.from_numpy(out)[1:, 5:], references.rms_norm(x)[0], roundings=16)
    read_only = out[:3, :20]
    read_only.flags.writeable = False
    with refused("^rms_norm: `out` must be memory that DLPack can share", torch.from_numpy(out)):
        ops.rms_norm(read_only, x)


@each_op
def test_torch_ops_skips_meta_tensors_but_refuses_a_mix(op):
    function, arguments = getattr(torch.ops.tilewright, op), example(op)
    tensors = tensors_of(arguments)
    on_meta = {name: tensor.to("meta") for name, tensor in tensors.items()}
    function(**passed(op, arguments | on_meta))
    for name in tensors:
        # PyTorch does not dispatch on an optional list, so that one is refused by the op itself.
        expected = "the CPU or a CUDA device" if name == "sources" else "(cpu|meta) like `.*`"
        with refused(f"^{op}: `.*` must be on {expected}, got (cpu|meta)$"):
            function(**passed(op, arguments | {name: on_meta[name]}))


@each_way_in
@each_op
def test_storage_offsets_are_honoured(way, op):
    arguments = example(op)
    for name, tensor in tensors_of(arguments).items():
        arguments[name] = tensor.new_empty(tensor.numel() + 3)[3:].view_as(tensor).copy_(tensor)
    getattr(way, op)(**passed(op, arguments))
    assert_same_tensors(arguments, called(op, example(op)))


@each_way_in
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_parameters_are_read_like_other_tensors(way, mode):
    arguments = example("linear")
    arguments |= {name: torch.nn.Parameter(arguments[name]) for name in ("weight", "bias")}
    with mode():
        way.linear(**arguments)
    assert_same_bits(arguments["out"].detach(), called("linear", example("linear"))["out"])


@each_op
def test_an_output_may_not_overlap_any_other_argument(op):
    arguments = example(op)
    tensors = tensors_of(arguments)
    for output, other in itertools.product(written_by(op), tensors):
        if other == output:
            continue
        # They share only the last bytes of one and the first of the other.
        shared = torch.zeros(2**18, dtype=torch.uint8)
        start = 2**17 - tensors[output].nbytes
        first = shared[start : 2**17].view(tensors[output].dtype).view_as(tensors[output])
        second = shared[2**17 - 8 :][: tensors[other].nbytes]
        second = second.view(tensors[other].dtype).view_as(tensors[other])
        names = f"`({output}|{other})`"
        with refused(f"^{op}: {names} must (not overlap|be exactly) {names}", shared):
            called(op, arguments | {output: first, other: second})


@pytest.mark.parametrize(
    ("op", "output", "source"),
    [
        ("filter_logits", "out", "logits"),
        ("linear", "out", "residual"),
        ("quantized_linear", "out", "residual"),
        ("rms_norm", "out", "x"),
        ("rms_norm", "residual_out", "residual"),
    ],
)
def test_in_place_gives_the_same_bits(op, output, source):
    arguments = example(op)
    called(op, arguments | {output: arguments[source]})
    assert_same_bits(arguments[source], called(op, example(op))[output])


@pytest.mark.parametrize(("op", "output"), [(op, name) for op in OPS for name in written_by(op)])
def test_an_output_may_not_be_broadcast(op, output):
    arguments = example(op)
    tensor = arguments[output]
    with refused(f"^{op}: `{output}` must not overlap itself", tensor):
        called(op, arguments | {output: tensor[:1].expand_as(tensor)})
