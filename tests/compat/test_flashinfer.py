import math
from dataclasses import replace

import pytest
import torch

import references
from harness import assert_same_bits, is_poison, refused
from paged import assert_nvfp4, assert_stored
from tilewright.compat import flashinfer
from tilewright.compat.flashinfer.utils import FP4Tensor
from trtllm import BF16, CASES, E4M3, SCALE, Case, Problem

Plain = flashinfer.BatchPrefillWithPagedKVCacheWrapper
WithSinks = flashinfer.BatchAttentionWithAttentionSinkWrapper
PLAIN = Case(True, (BF16, BF16, BF16), 3, 16, -1, False)
NARROW = replace(PLAIN, dtypes=(E4M3, E4M3, "nvfp4"))
each_entry = pytest.mark.parametrize("prefill", [False, True], ids=["decode", "prefill"])


def small(case=PLAIN, **changes):
    return Problem(replace(case, **changes), "cpu", 40, 20, 200)


@pytest.mark.parametrize("case", CASES[::7], ids=str)
def test_a_sample_of_the_gpus_cases(case):
    small(case).check()


@each_entry
def test_every_spelling_of_the_cache(prefill):
    problem = small(prefill=prefill)
    cache, expected = problem.cache, problem.by_trtllm()
    by_token = cache.transpose(2, 3).contiguous()
    assert_same_bits(problem.by_trtllm(kv_cache=cache.unbind(1)), expected)
    assert_same_bits(problem.by_trtllm(kv_cache=by_token, kv_layout="NHD"), expected)
    assert_same_bits(problem.by_trtllm(seq_lens=problem.lengths.view(torch.uint32)), expected)
    assert_same_bits(problem.by_trtllm(bmm1_scale=torch.tensor([SCALE])), expected)
    assert_same_bits(
        problem.planned(Plain(problem.workspace)).run(problem.query, by_token), expected
    )
    shared = problem.by_trtllm(kv_cache=cache[:, :1])
    assert_same_bits(shared, problem.by_trtllm(kv_cache=(cache[:, 0], cache[:, 0])))


def test_several_queries_for_each_decoding_request():
    problem = small()
    problem.queries[:] = 3
    problem.query, problem.case = problem.query[:9], replace(PLAIN, prefill=False)
    expected = problem.expected()
    assert_stored(problem.by_trtllm(q_len_per_req=3), expected.out, problem.errors(expected)[0])


@each_entry
def test_new_outputs(prefill):
    problem = small(NARROW, prefill=prefill)
    expected = problem.expected()
    assert problem.by_trtllm().dtype is E4M3
    assert problem.by_trtllm(out_dtype=torch.float16).dtype is torch.float16
    out = problem.by_trtllm(out_dtype="nvfp4", o_sf_scale=900.0, o_sf_vec_size=16)
    assert (out.dtype, out.original_shape, len(out.scale)) == ("nvfp4", problem.query.shape, 128)
    assert_nvfp4(out.data, out.scale, 0, 900.0, expected.out, problem.errors(expected)[0])


def test_decode_and_prefill_share_one_tensor_of_scales(cpu):
    scales, start, checks = cpu.poisoned((256, 128), E4M3), 120, []
    for problem in (small(NARROW, prefill=False), small(NARROW)):
        data = cpu.poisoned((len(problem.query), 16, 64), torch.uint8)
        out = problem.by_trtllm(out=FP4Tensor(data, scales, start), o_sf_scale=500.0)
        assert (out.data is data, out.scale is scales, out.scale_start_index) == (True, True, start)
        expected = problem.expected()
        checks.append((data, scales, start, 500.0, expected.out, problem.errors(expected)[0]))
        start += len(data)
    for check in checks:
        assert_nvfp4(*check)
    scales.view(torch.uint8).flatten()[references.nvfp4_scale_offsets(range(120, start), 128)] = 255
    assert is_poison(scales)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_cap_on_large_logits_leaves_the_sink_alone(has_sinks):
    problem = small(has_sinks=has_sinks)
    problem.query *= 16
    problem.check_wrapper(problem.expected(soft_cap=2.0), soft_cap=2.0)


def test_a_plan_is_not_causal_unless_asked_and_its_window_looks_only_back():
    problem = small(batch=1, window_left=30)
    out = problem.planned(Plain(problem.workspace, "HND"), causal=False).run(
        problem.query, problem.cache, sinks=(sinks := torch.rand(16))
    )
    keys, values = problem.cache[problem.table[0]].permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :220]
    options = {"causal": False, "window": 31, "window_behind_only": True, "sinks": sinks}
    expected = references.attention(problem.query, keys, values, SCALE, **options)
    assert_stored(out, expected.out, problem.errors(expected)[0])


def test_a_plan_keeps_its_own_copy_and_the_sink_wrappers_scale_replaces_it():
    problem = small(has_sinks=True)
    expected = problem.by_trtllm()
    wrapper = problem.planned(WithSinks(problem.workspace, "HND", window_left=3), sm_scale=9.0)
    problem.query_starts.zero_()
    assert_same_bits(wrapper.run(problem.query, problem.cache, problem.sinks, SCALE), expected)
    with pytest.raises(TypeError, match="give the sinks and then `sm_scale`"):
        wrapper.run(problem.query, problem.cache)


@each_entry
@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (PLAIN, {"kv_layout": "DHN"}, "`kv_layout` must be one of HND, NHD, got 'DHN'"),
        (PLAIN, {"kv_cache": torch.zeros(4, 3, 8, 16, 128)}, "must be a pair, or have 5"),
        (PLAIN, {"window_left": -2}, "`window_left` must be -1 or more, got -2"),
        (PLAIN, {"o_sf_scale": 2.0}, "are for NVFP4 output only"),
        (PLAIN, {"out_dtype": "fp4"}, "`out_dtype` must be a dtype or the name of one"),
        (PLAIN, {"out": torch.zeros(1), "out_dtype": BF16}, "`out` must have the dtype"),
        (PLAIN, {"out_dtype": "nvfp4", "o_sf_scale": 2.0}, "needs a float8_e4m3fn `query`"),
        (NARROW, {"out_dtype": "nvfp4"}, "needs `o_sf_scale`"),
        (NARROW, {"out_dtype": "nvfp4", "o_sf_scale": 1, "o_sf_vec_size": 32}, "None or 16"),
        (NARROW, {"out_dtype": "nvfp4", "o_sf_scale": math.inf}, "must be positive and finite"),
    ],
)
def test_bad_trtllm_arguments(prefill, case, options, message):
    with refused(message):
        small(case, prefill=prefill).by_trtllm(**options)


def test_bad_fp4_tensors():
    data, scale = torch.zeros(5, 2, 8, dtype=torch.uint8), torch.zeros(128, 4, dtype=E4M3)
    for arguments, message in [
        ((data.float(), scale), "`data` must be uint8"),
        ((data, scale.float()), "`scale` must be float8_e4m3fn"),
        ((data, scale[:100]), "multiple of 128 rows, got 100"),
        ((data, scale, 124), "room for 5 tokens in the 128 rows"),
        ((data, scale, -1), "room for 5 tokens"),
        ((data, scale, 0, (5, 2, 8)), "`original_shape` must be"),
    ]:
        with refused(message):
            FP4Tensor(*arguments)


def test_wrappers_refuse_what_they_do_not_do_and_keep_their_plan():
    problem = small()
    wrapper = Plain(problem.workspace, "HND")
    with refused("call `plan` first"):
        wrapper.run(problem.query, problem.cache)
    expected = problem.planned(wrapper).run(problem.query, problem.cache)
    for name, value in [
        ("custom_mask", torch.ones(1)),
        ("pos_encoding_mode", "ROPE_LLAMA"),
        ("prefix_len_ptr", torch.ones(1)),
        ("disable_split_kv", True),
        ("q_data_type", "half precision"),
    ]:
        with refused(f"plan: `{name}` "):
            problem.planned(wrapper, **{name: value})
    with refused(r"the dtype of `q` must be torch\.bfloat16, as planned, got torch\.float16"):
        wrapper.run(problem.query.half(), problem.cache)
    with refused("`window_left` must be -1, as planned, got 5"):
        wrapper.run(problem.query, problem.cache, window_left=5)
    with refused("a key page's heads, slots and channels must be"):
        wrapper.run(problem.query, problem.cache.transpose(2, 3))
    assert_same_bits(wrapper.run(problem.query, problem.cache), expected)
    with refused("`jit_args` is not supported"):
        Plain(problem.workspace, jit_args=[])
    with refused("`use_cuda_graph` needs qo_indptr_buf"):
        Plain(problem.workspace, use_cuda_graph=True)
    buffers = [torch.empty(size, dtype=torch.int32) for size in (4, 4, 2, 3)]
    with refused(r"`paged_kv_indices` must have shape \[2\]"):
        problem.planned(Plain(problem.workspace, "HND", True, *buffers))
