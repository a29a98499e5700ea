"""Quantised checkpoints in the engine, against transformers in f32 on the dequantised weights."""

import pytest
import torch

import mxfp4_models
import quantized_checkpoints
import tiny_models
from quantized_checkpoints import E4M3, awq, compressed, fp8, gptq, w8a8
from served import is_fused, logprob_errors
from tilewright import runtime

_FP4 = {"num_bits": 4, "type": "float"}
WEIGHT_ONLY = {
    "gptq 4": gptq(4, 64),
    "gptq 8 per channel": gptq(8, -1, desc_act=True),
    "awq": awq(32),
    "fp8 per tensor": fp8(),
    "fp8 blocks": fp8([128, 128]),
    "fp8 per channel": compressed("float-quantized", type="float", strategy="channel"),
    "w4a16": compressed("pack-quantized", num_bits=4, symmetric=False, group_size=32),
    "w8a16": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "mxfp4": compressed("mxfp4-pack-quantized", **_FP4, group_size=32, scale_dtype=torch.uint8),
    "nvfp4": compressed(
        "nvfp4-pack-quantized", **_FP4, strategy="tensor_group", group_size=16, scale_dtype=E4M3
    ),
}
_FP8_TOKENS = {"type": "float", "strategy": "token", "dynamic": True}
FOR_EXPERTS = {name: each for name, each in WEIGHT_ONLY.items() if name != "nvfp4"} | {
    "fp8 per channel": compressed("float-quantized", _FP8_TOKENS, type="float", strategy="channel"),
    "w8a16": compressed("pack-quantized", num_bits=8, group_size=64),
}
_OPTIONS = {"dtype": "float16", "max_logprobs": -1, "enable_prefix_caching": False}


def rms_errors(llm, reference):
    """Fused, at the fastest level and at avx2, and then through vLLM's own modules."""
    assert is_fused(llm)
    errors, fastest = [], runtime.active_isa()
    for isa in (fastest, "avx2", fastest):
        if len(errors) == 2:
            llm.apply_model(lambda model: vars(model).pop("forward"))
        runtime.set_isa(isa)
        errors.append(float(logprob_errors(llm, reference)[0].square().mean().sqrt()))
    return errors


def kept_bytes(model):
    layers = model.model.layers
    return sum(each.nbytes for name, each in layers.named_parameters() if "proj.bias" not in name)


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_weight_only_checkpoints_cost_only_f16s_rounding(engine, tmp_path, name):
    family = ("qwen2", "qwen3")[list(WEIGHT_ONLY).index(name) % 2]
    reference = quantized_checkpoints.save(tmp_path, family, WEIGHT_ONLY[name])
    with engine(tmp_path, **_OPTIONS) as llm:
        assert max(rms_errors(llm, reference)) < 0.006
        assert llm.apply_model(kept_bytes)[0] < 3000  # Just the norms.


@pytest.mark.parametrize(
    ("strategy", "dynamic", "symmetric"),
    [
        ("channel", True, True),
        ("channel", True, False),
        ("tensor", False, True),
        ("channel", False, False),
    ],
)
def test_int8_checkpoints_round_their_activations(engine, tmp_path, strategy, dynamic, symmetric):
    reference = quantized_checkpoints.save(tmp_path, "llama", w8a8(strategy, dynamic, symmetric))
    quantized_checkpoints.round_inputs(reference, dynamic, symmetric)
    with engine(tmp_path, **_OPTIONS | {"dtype": "float32"}) as llm:
        # The rounding itself costs 0.06 or more. What is left is an odd value on a tie.
        assert max(rms_errors(llm, reference)) < 0.02


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_fp8_at_load(engine, checkpoint, family):
    changes = tiny_models.every_route(family)
    with engine(checkpoint(family, **changes), quantization="fp8", **_OPTIONS) as llm:
        errors = rms_errors(llm, tiny_models.model(family, **changes))
    assert 0.05 < min(errors) <= max(errors) < 0.3


@pytest.mark.parametrize("name", FOR_EXPERTS)
def test_weight_only_experts(engine, tmp_path, name):
    family = ("mixtral", "qwen3_moe")[list(FOR_EXPERTS).index(name) % 2]
    reference = quantized_checkpoints.save(tmp_path, family, FOR_EXPERTS[name])
    with engine(tmp_path, **_OPTIONS) as llm:
        assert max(rms_errors(llm, reference)) < 0.006
        assert llm.apply_model(kept_bytes)[0] < 3000


def test_int8_experts_round_their_activations(engine, tmp_path):
    reference = quantized_checkpoints.save(tmp_path, "mixtral", w8a8("channel", True, True))
    quantized_checkpoints.round_inputs(reference, True, True)
    with engine(tmp_path, **_OPTIONS | {"dtype": "float32"}) as llm:
        assert max(rms_errors(llm, reference)) < 0.02


def test_gpt_oss_in_mxfp4(engine, tmp_path):
    reference = mxfp4_models.save(tmp_path)
    with engine(tmp_path, **_OPTIONS | {"dtype": "float32"}) as llm:
        assert max(rms_errors(llm, reference)) < 2e-5


def test_reloaded_weights_are_used(engine, tmp_path):
    quantized_checkpoints.save(tmp_path / "first", "mixtral", awq(32))
    other = quantized_checkpoints.save(tmp_path / "second", "mixtral", awq(32))  # With other zeros.
    with engine(tmp_path / "first", **_OPTIONS) as llm:
        assert logprob_errors(llm, other)[0].abs().max() > 0.1
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "second")})
        assert max(rms_errors(llm, other)) < 0.006


def test_vllm_itself_refuses_act_order(engine, tmp_path):
    quantized_checkpoints.save(tmp_path, "llama", gptq(4, 64, desc_act=True))
    with pytest.raises(ValueError, match="desc_act"), engine(tmp_path, **_OPTIONS):
        pass
