"""Real layer sizes, which alone reach schedules that split K or give a block several tiles."""

import pytest
import torch

from harness import assert_same_bits
from quantized import E4M3, usual_weight
from quantized_products import check, inputs_of, multiply, random_input

_LAYERS = {
    "packed.uint4": {},
    "packed.uint4-symmetric": {"zeros": None, "scales": torch.bfloat16},
    "packed.uint4-order": {"order": True},
    "packed.uint8": {},
    "packed.int8": {"group_size": 0},
    "packed.e4m3": {"group_size": 0},
    "packed.e4m3-blocks": {"channels_per_scale": 128, "scales": torch.float32},
    "packed.e2m1-mxfp4": {"group_size": 32},
    "packed.e2m1-nvfp4": {"group_size": 16, "scales": E4M3, "global_scale": 0.037},
    "rows.int8": {"group_size": 0, "scales": torch.float32},
    "rows.e4m3": {"group_size": 0, "scales": torch.float32},
    "rows.e4m3-blocks": {"channels_per_scale": 128, "scales": torch.float32},
    "gptq.uint4-groups": {"groups": True},
    **{kind: {} for kind in ("rows.uint4", "columns.int8", "gptq.uint3", "gptq.uint4")},
    **{kind: {} for kind in ("awq.uint4", "wna16.uint4", "marlin.uint4", "marlin.e4m3")},
    **{kind: {} for kind in ("marlin_sparse.uint4", "qqq.group", "aqlm.1x16", "aqlm.2x8")},
    **{f"ggml.{code}": {} for code in ("q4_0", "q4_k", "q6_k", "q8_0", "iq2_xs")},
}


@pytest.mark.parametrize("shape", [(4096, 4096), (8976, 7392)], ids=["even", "awkward"])
@pytest.mark.parametrize("layer", _LAYERS)
def test_real_sizes(gpu, layer, shape):
    kind = layer.partition("-")[0]
    with torch.device("cuda"):
        weight = usual_weight(kind, *shape, **_LAYERS[layer])
        x_kinds = ["bf16", "f16", *inputs_of(kind)[4 : 5 if "order" in layer else 6]]
        for x_kind in x_kinds:
            for rows in (1, 16, 60, 600):
                given = random_input(x_kind, rows, weight.exact.shape[1], 128)
                check(
                    gpu, weight, out_dtype=torch.bfloat16 if rows > 16 else torch.float32, **given
                )
                assert_same_bits(multiply(gpu, weight, **given), multiply(gpu, weight, **given))
        check(gpu, weight, **given, activation="silu", gate="halves")
