"""Runs the common dense models as `DenseLayer`s.

Module by module, a small model spends more of a decode step in Python than in its kernels.
"""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.config import CompilationMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models.transformers.base import VLLM_ATTN_ATTR

from tilewright.compat import vllm_cpu
from tilewright.integrations.dense_layer import (
    Architecture,
    Buffers,
    DenseLayer,
    Norm,
    rotary_table,
)
from tilewright.integrations.matrices import Matrix
from tilewright.integrations.vllm.layers import PackedProduct, gate_activation

_VLLM = "vllm.model_executor.models"
_DECODER_OF_MODEL = {
    f"{_VLLM}.transformers.TransformersForCausalLM": (
        "transformers.models.llama.modeling_llama.LlamaModel",
        "transformers.models.qwen2.modeling_qwen2.Qwen2Model",
    ),
    f"{_VLLM}.gemma3.Gemma3ForCausalLM": (f"{_VLLM}.gemma3.Gemma3Model",),
    f"{_VLLM}.mistral.MistralForCausalLM": (f"{_VLLM}.mistral.MistralModel",),
    f"{_VLLM}.qwen3.Qwen3ForCausalLM": (f"{_VLLM}.qwen3.Qwen3Model",),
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


def _linears(layer: Any) -> list[Any]:
    attention, mlp = layer.self_attn, layer.mlp
    owners = {"qkv_proj": attention, "o_proj": attention, "gate_up_proj": mlp, "down_proj": mlp}
    return [getattr(owner, name, None) for name, owner in owners.items()]


def _attention(layer: Any) -> Any:
    return getattr(layer.self_attn, VLLM_ATTN_ATTR)


def _gate(layer: Any) -> Any:
    return getattr(layer.mlp.act_fn, "act", layer.mlp.act_fn)  # It may sit inside a quantiser.


def _is_plain_linear(linear: Any) -> bool:
    if not isinstance(getattr(linear, "cpu_linear", None), PackedProduct):
        return False
    method = type(linear.quant_method).__name__
    has_scheme = method == "CompressedTensorsLinearMethod"
    return (type(linear.scheme).__name__ if has_scheme else method) in _PLAIN_METHODS


def _is_plain(layer: Any) -> bool:
    rope = getattr(layer.self_attn, "rotary_emb", None)
    return (
        all(map(_is_plain_linear, _linears(layer)))
        and type(_gate(layer)) in (SiluAndMul, GeluAndMul)
        and type(_attention(layer)) is Attention
        and (rope is None or _is_plain_rope(rope))
        and not getattr(layer.self_attn, "do_llama_4_scaling", False)
        and getattr(layer, "ada_rms_norm_t_cond", None) is None
    )


def _is_plain_rope(rope: Any) -> bool:
    same = ("forward", "forward_cpu")
    inherits = all(
        getattr(type(rope), name, None) is getattr(RotaryEmbedding, name) for name in same
    )
    return inherits and rope.is_neox_style


def can_fuse(model: Any, config: Any) -> bool:
    """Whether `DenseForward` does all that `model` would, under the engine's configuration."""
    return (
        _class_name(getattr(model, "model", None)) in _DECODER_OF_MODEL.get(_class_name(model), ())
        and config.compilation_config.mode == CompilationMode.NONE
        and config.parallel_config.world_size == 1
        and config.lora_config is None
        and config.kv_transfer_config is None
        and not config.model_config.uses_mrope
        and all(_is_plain(layer) for layer in model.model.layers)
    )


class _Projection(NamedTuple):
    matrix: Matrix
    bias: Tensor | None


class _Layer:
    def __init__(self, layer: Any, norm_offset: float) -> None:
        projections = [
            _Projection(linear.cpu_linear.matrix, linear.bias) for linear in _linears(layer)
        ]
        self.dense = DenseLayer(layer, projections, gate_activation(_gate(layer)), norm_offset)
        self.attention = _attention(layer)
        rope = getattr(layer.self_attn, "rotary_emb", None)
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


class DenseForward:
    """A model's `forward`. It keeps the weights that the model has now."""

    def __init__(self, model: Any) -> None:
        decoder = model.model
        offset = float(isinstance(decoder.norm, GemmaRMSNorm))
        self._embed = model.embed_input_ids
        self._layers = [_Layer(layer, offset) for layer in decoder.layers]
        self._norm = Norm(decoder.norm, offset)
        # A transformers model computes the angles for all its layers. vLLM's layers have tables.
        self._shared_rope = getattr(decoder, "rotary_emb", None)
        attention = self._layers[0].attention
        self._architecture = Architecture(
            heads=attention.num_heads,
            kv_heads=attention.num_kv_heads,
            head_size=attention.head_size,
            intermediate_size=decoder.layers[0].mlp.down_proj.input_size,
            norm_offset=offset,
        )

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
            shared_table = rotary_table(self._shared_rope, positions.unsqueeze(0))[0]
        for layer in self._layers:
            if layer.cos_sin is None:
                layer.dense.before_attention(buffers, buffers.token_numbers, shared_table)
            else:
                layer.dense.before_attention(buffers, positions, layer.cos_sin)
            if context.attn_metadata is None:  # A run that only measures memory.
                buffers.attended.zero_()
            else:
                layer.attend(buffers, context)
            layer.dense.after_attention(buffers)
        return buffers.normalize(self._norm)
