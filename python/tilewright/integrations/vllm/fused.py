"""Runs the common models as `DecoderLayer`s.

Module by module, a small model spends more of a decode step in Python than in its kernels.
"""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.config import CompilationMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models.transformers.base import VLLM_ATTN_ATTR

from tilewright.compat import vllm_cpu
from tilewright.integrations.decoder_layer import (
    Architecture,
    Buffers,
    DecoderLayer,
    Norm,
    rotary_table,
)
from tilewright.integrations.feed_forward import Mixture, Mlp
from tilewright.integrations.matrices import Matrix
from tilewright.integrations.vllm.experts import PackedExperts
from tilewright.integrations.vllm.layers import PackedProduct, gate_activation
from tilewright.integrations.vllm.lora import AdaptedMatrix

_VLLM = "vllm.model_executor.models"
_DECODER_OF_MODEL = {
    f"{_VLLM}.transformers.TransformersForCausalLM": (
        "transformers.models.llama.modeling_llama.LlamaModel",
        "transformers.models.qwen2.modeling_qwen2.Qwen2Model",
    ),
    f"{_VLLM}.gemma3.Gemma3ForCausalLM": (f"{_VLLM}.gemma3.Gemma3Model",),
    f"{_VLLM}.mistral.MistralForCausalLM": (f"{_VLLM}.mistral.MistralModel",),
    f"{_VLLM}.qwen3.Qwen3ForCausalLM": (f"{_VLLM}.qwen3.Qwen3Model",),
    f"{_VLLM}.mixtral.MixtralForCausalLM": (f"{_VLLM}.mixtral.MixtralModel",),
    f"{_VLLM}.qwen3_moe.Qwen3MoeForCausalLM": (f"{_VLLM}.qwen3_moe.Qwen3MoeModel",),
    f"{_VLLM}.gpt_oss.GptOssForCausalLM": (f"{_VLLM}.gpt_oss.GptOssModel",),
}
# The methods and schemes that only multiply. Others also rotate, scale or round their operands.
_PLAIN_METHODS = {
    "UnquantizedLinearMethod",
    "AutoGPTQLinearMethod",
    "AutoAWQMarlinLinearMethod",
    "Fp8LinearMethod",
    "Fp8PerTensorOnlineLinearMethod",
    "CompressedTensorsWNA16",
    "CompressedTensorsW8A8Int8",
    "CompressedTensorsW8A8Fp8",
    "CompressedTensorsW8A16Fp8",
    "CompressedTensorsW4A4Mxfp4",
    "CompressedTensorsW4A4Fp4",
}


def _class_name(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _child(module: Any, *names: str) -> Any:
    """Under whichever of these names this model gives it, or None."""
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def _base(module: Any) -> Any:
    """Without the LoRA layer that may wrap it."""
    return getattr(module, "base_layer", module)


def _attention_block(layer: Any) -> Any:
    return _child(layer, "self_attn", "attn")


def _attention(layer: Any) -> Any:
    return getattr(_attention_block(layer), VLLM_ATTN_ATTR)


def _mlp_block(layer: Any) -> Any:
    return _child(layer, "mlp", "block_sparse_moe")


def _linears(layer: Any) -> list[Any]:
    """Those of attention, and then the router or those of the MLP."""
    attention, mlp = _attention_block(layer), _mlp_block(layer)
    linears = [_child(attention, "qkv_proj"), _child(attention, "o_proj")]
    if hasattr(mlp, "experts"):
        return [*linears, _child(mlp, "gate", "router")]
    return [*linears, _child(mlp, "gate_up_proj"), _child(mlp, "down_proj")]


def _gate(mlp: Any) -> Any:
    return getattr(mlp.act_fn, "act", mlp.act_fn)  # It may sit inside a quantiser.


def _experts(runner: Any) -> Any:
    return getattr(_base(runner).routed_experts.quant_method.moe_kernel, "fused_experts", None)


def _is_plain_linear(linear: Any) -> bool:
    if not isinstance(getattr(linear, "cpu_linear", None), PackedProduct):
        return False
    method = type(linear.quant_method).__name__
    has_scheme = method == "CompressedTensorsLinearMethod"
    return (type(linear.scheme).__name__ if has_scheme else method) in _PLAIN_METHODS


def _is_plain_mlp(mlp: Any) -> bool:
    if not hasattr(mlp, "experts"):
        return type(_gate(mlp)) in (SiluAndMul, GeluAndMul)
    runner = _base(mlp.experts)
    return (
        isinstance(_experts(runner), PackedExperts)
        and runner.shared_experts is None
        and type(runner.router) is CPURouter
        and runner.router.eplb_state is None
        and runner.moe_config.dp_size == 1
        and runner.moe_config.hidden_dim == runner.moe_config.hidden_dim_unpadded
    )


def _is_plain(layer: Any) -> bool:
    block = _attention_block(layer)
    rope = getattr(block, "rotary_emb", None)
    return (
        all(_is_plain_linear(_base(linear)) for linear in _linears(layer))
        and _is_plain_mlp(_mlp_block(layer))
        and type(_attention(layer)) is Attention
        and (rope is None or _is_plain_rope(rope))
        and not getattr(block, "do_llama_4_scaling", False)
        and getattr(layer, "ada_rms_norm_t_cond", None) is None
    )


def _is_plain_rope(rope: Any) -> bool:
    same = ("forward", "forward_cpu")
    inherits = all(
        getattr(type(rope), name, None) is getattr(RotaryEmbedding, name) for name in same
    )
    return inherits and rope.is_neox_style


def can_fuse(model: Any, config: Any) -> bool:
    """Whether `FusedForward` does all that `model` would, under the engine's configuration."""
    return (
        _class_name(getattr(model, "model", None)) in _DECODER_OF_MODEL.get(_class_name(model), ())
        and config.compilation_config.mode == CompilationMode.NONE
        and config.parallel_config.world_size == 1
        and config.kv_transfer_config is None
        and not config.model_config.uses_mrope
        and not config.aux_output_config.enable_return_routed_experts
        and all(_is_plain(layer) for layer in model.model.layers)
    )


class _Projection(NamedTuple):
    matrix: Matrix
    bias: Tensor | None


def _projection(linear: Any) -> _Projection:
    matrix = _base(linear).cpu_linear.matrix
    adapted = linear is not _base(linear)
    return _Projection(AdaptedMatrix(matrix, linear) if adapted else matrix, linear.bias)


def _feed_forward(mlp: Any, projections: list[_Projection]) -> Mlp | Mixture:
    if not hasattr(mlp, "experts"):
        return Mlp(projections[0], projections[1], gate_activation(_gate(mlp)))
    router = _base(mlp.experts).router
    return Mixture(projections[0], _experts(mlp.experts), router.top_k, router.renormalize)


class _Layer:
    def __init__(self, layer: Any, architecture: Architecture) -> None:
        qkv, output, *others = map(_projection, _linears(layer))
        block, mlp = _attention_block(layer), _feed_forward(_mlp_block(layer), others)
        self.core = DecoderLayer(layer, block, (qkv, output), mlp, architecture)
        self.attention = _attention(layer)
        rope = getattr(block, "rotary_emb", None)
        self.cos_sin: Tensor | None = None if rope is None else rope.cos_sin_cache

    def attend(self, buffers: Buffers, context: Any) -> None:
        attention, settings = self.attention, self.attention.impl
        batch = context.attn_metadata[attention.layer_name]
        pages, heads, page_size, _ = attention.kv_cache.shape
        keys, values = attention.kv_cache.view(pages, heads, 2, page_size, -1).unbind(2)
        kind = (attention._k_scale_float, attention._v_scale_float, settings.kv_cache_dtype)
        slots = context.slot_mapping[attention.layer_name]
        vllm_cpu.cpu_attn_reshape_and_cache(
            buffers.key, buffers.value, keys, values, slots, "vec", *kind
        )
        vllm_cpu.cpu_attention_with_kv_cache(
            buffers.query,
            keys,
            values,
            buffers.attended_heads,
            batch.query_start_loc,
            batch.seq_lens,
            settings.scale,
            batch.causal,
            settings.alibi_slopes,
            settings.sliding_window,
            batch.block_table,
            settings.logits_soft_cap,
            batch.scheduler_metadata,
            settings.sinks,
            batch.dynamic_causal,
            *kind,
        )


class FusedForward:
    """A model's `forward`. It keeps the weights that the model has now."""

    def __init__(self, model: Any) -> None:
        decoder = model.model
        offset = float(isinstance(decoder.norm, GemmaRMSNorm))
        self._embed = model.embed_input_ids
        self._norm = Norm(decoder.norm, offset)
        # A transformers model computes the angles for all its layers. vLLM's layers have tables.
        self._shared_rope = getattr(decoder, "rotary_emb", None)
        attention = _attention(decoder.layers[0])
        self._architecture = Architecture(
            heads=attention.num_heads,
            kv_heads=attention.num_kv_heads,
            head_size=attention.head_size,
            norm_offset=offset,
        )
        self._layers = [_Layer(layer, self._architecture) for layer in decoder.layers]

    def __call__(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        embedded = self._embed(input_ids) if inputs_embeds is None else inputs_embeds
        buffers = Buffers(embedded, self._architecture)
        context = get_forward_context()
        if self._shared_rope is not None:
            head_size = self._architecture.head_size
            shared_table = rotary_table(self._shared_rope, head_size, positions.unsqueeze(0))[0]
        for layer in self._layers:
            if layer.cos_sin is None:
                layer.core.before_attention(buffers, buffers.token_numbers, shared_table)
            else:
                layer.core.before_attention(buffers, positions, layer.cos_sin)
            if context.attn_metadata is None:  # A run that only measures memory.
                buffers.attended.zero_()
            else:
                layer.attend(buffers, context)
            layer.core.after_attention(buffers)
        return buffers.normalize(self._norm)
