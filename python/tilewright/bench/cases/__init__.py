"""The benchmark cases, by family. A case allocates nothing until it is built."""

from collections.abc import Callable

from tilewright.bench.case import Builders, Setup
from tilewright.bench.cases import (
    attention,
    cache,
    elementwise,
    experts,
    indexer,
    latent,
    linear,
    lora,
    model,
    projection,
    quantize,
    quantized,
    routing,
    sampling,
    upkeep,
)

FAMILIES: dict[str, Callable[[Setup], Builders]] = {
    "call": elementwise.call_cases,
    "activation": elementwise.activation_cases,
    "norm": elementwise.norm_cases,
    "rotary": elementwise.rotary_cases,
    "quantize": quantize.cases,
    "linear": linear.cases,
    "quantized": quantized.cases,
    "experts": experts.cases,
    "lora": lora.cases,
    "routing": routing.cases,
    "attention": attention.cases,
    "latent": latent.cases,
    "projection": projection.cases,
    "indexer": indexer.cases,
    "cache": cache.cases,
    "upkeep": upkeep.cases,
    "sampling": sampling.cases,
    "model": model.cases,
}
