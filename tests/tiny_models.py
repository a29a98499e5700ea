"""Tiny transformers models with random weights, in memory or as checkpoint folders.

The weights are large, so that a wrong window, rope, norm or bias changes the logits plainly. To add
a family, add an entry to `FAMILIES`.
"""

import copy
import json

import tokenizers
import torch
import transformers

import tilewright

PAD, BOS, EOS, IMAGE = range(4)
_SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<image>"]
VOCABULARY = len(_SPECIAL_TOKENS) + 256  # A token for each byte.
WINDOW = 7
CHAT_TEMPLATE = "<s>{% for turn in messages %}Q: {{ turn.content }}\n{% endfor %}A:"

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "rms_norm_eps": 0.03,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_MIXED_LAYERS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _MIXED_LAYERS | {"query_pre_attn_scalar": 20}
_ROUTES = {"num_experts_per_tok": 2}
_QWEN_EXPERTS = _ROUTES | {"num_experts": 5, "moe_intermediate_size": 44}
_EXPERTS = _ROUTES | {"num_local_experts": 5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_GPT_OSS = {
    "rms_norm_eps": 1e-5,  # vLLM takes no other.
    "rope_parameters": YARN | {"rope_theta": 500.0, "beta_fast": 32.0, "beta_slow": 1.0},
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": _MIXED_LAYERS | {"use_sliding_window": True},
    "qwen3": {},
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "mixtral": _EXPERTS | {"sliding_window": WINDOW},
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "gpt_oss": _EXPERTS | _MIXED_LAYERS | _GPT_OSS,
}
"""By model type, the settings that turn on what is particular to it."""

RELATIVES = {
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 52},
    "olmoe": _ROUTES | {"num_experts": 5, "head_dim": 18},
    "granitemoe": _EXPERTS
    | {f"{part}_multiplier": 0.6 for part in ("embedding", "residual", "attention")}
    | {"logits_scaling": 2.0, "head_dim": 18},
}
"""The same, for those that differ too little from one above to need every test."""


_SERVED_ONLY = {
    "deepseek_v3": _ROUTES
    | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 44}
    | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "rms_norm_eps": 1e-6}
    | {"q_lora_rank": 40, "kv_lora_rank": 48, "qk_nope_head_dim": 24, "v_head_dim": 20}
    | {"qk_rope_head_dim": 16, "head_dim": 16, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    | {"rope_parameters": YARN | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0}},
}
"""And for those that only vLLM runs on our kernels."""


def every_route(family):
    """For tests in 16 bits, where rounding could otherwise send a token to another expert."""
    has_experts = "num_experts_per_tok" in (FAMILIES | RELATIVES | _SERVED_ONLY)[family]
    return {"num_experts_per_tok": 5} if has_experts else {}


def config(family, **changes):
    """`changes` go to the text model's configuration."""
    settings = copy.deepcopy(
        _COMMON | (FAMILIES | RELATIVES | _SERVED_ONLY).get(family, {}) | changes
    )
    if family == "gemma3":
        settings = {
            "text_config": settings,
            "vision_config": dict(_VISION),
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE,
        }
    return transformers.AutoConfig.for_model(family, **settings)


def model(family, dtype=torch.float32, kind=transformers.AutoModelForCausalLM, seed=0, **changes):
    """The same weights in every dtype: all three hold them exactly."""
    # transformers' faster experts need rows that are a multiple of 16 bytes.
    options = {"dtype": dtype, "experts_implementation": "eager"}
    built = kind.from_config(config(family, **changes), **options).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in built.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            values *= 1.5 * parameter.shape[-1] ** -0.5
        else:
            is_scale = name.endswith("weight") and not family.startswith("gemma")
            values = 0.4 * values + is_scale
        parameter.data.copy_(values.half().bfloat16())
    return built


def tokens(*shape, seed=0):
    """Random ids, none of them special."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(len(_SPECIAL_TOKENS), VOCABULARY, shape, generator=generator)


def tokenizer():
    names = [*_SPECIAL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
        padding_side="left",
    )


def save(folder, family, dtype=torch.float32, **changes):
    """Writes a checkpoint, with its tokenizer, and returns `folder`."""
    model(family, dtype, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def mark_quantized(folder, quantization):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | {"quantization_config": quantization})
    )


def padded(ids, lengths, side):
    """The inputs for a batch in which row i keeps `lengths[i]` of its tokens."""
    mask = torch.arange(ids.shape[1]) < torch.tensor(lengths).unsqueeze(1)
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids.where(mask, PAD), "attention_mask": mask.long()}


def pair(family, *args, **options):
    """A stock model, and its accelerated twin."""
    return model(family, *args, **options), tilewright.accelerate(model(family, *args, **options))
