"""Each op in plain float64, written from its definition and sharing nothing with the kernels."""

import math
from typing import NamedTuple

import torch


def exact(tensor):
    return tensor.detach().double()


def activate(x, activation, gate="none", alpha=1.702, limit=7.0):
    x, up = exact(x), 1.0
    if gate == "halves":
        x, up = x.chunk(2, -1)
    elif gate == "interleaved":
        x, up = x[..., 0::2], x[..., 1::2]
    if activation == "swiglu_oai":
        x = x.clamp(max=limit)
        return x * torch.sigmoid(alpha * x) * (up.clamp(-limit, limit) + 1)
    factor = {
        "identity": lambda: 1.0,
        "silu": lambda: torch.sigmoid(x),
        "gelu": lambda: 0.5 * torch.erfc(-x / math.sqrt(2)),
        "gelu_tanh": lambda: 0.5 + 0.5 * torch.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)),
        "gelu_quick": lambda: torch.sigmoid(1.702 * x),
    }[activation]()
    return x * factor * up


def rms_norm(z, weight=None, eps=1e-6, weight_offset=0.0, bias=None):
    """Returns the result and rstd."""
    z = exact(z)
    rstd = (z.square().mean(-1, keepdim=True) + eps).rsqrt()
    out = z * rstd * ((1.0 if weight is None else exact(weight)) + weight_offset)
    return out if bias is None else out + exact(bias), rstd


def rotary(heads, positions, cos_sin, interleaved=False, channel_offset=0, inverse=False):
    """`heads` is `[..., heads, head_size]`."""
    out = exact(heads).clone()
    cos, sin = exact(cos_sin)[positions.long()].unsqueeze(-2).chunk(2, -1)
    pairs = torch.arange(cos.shape[-1])
    first = channel_offset + (2 * pairs if interleaved else pairs)
    second = first + (1 if interleaved else len(pairs))
    turned = torch.complex(out[..., first], out[..., second])
    turned = turned * torch.complex(cos, -sin if inverse else sin)
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def linear(x, weight, bias=None, residual=None, activation="identity", **options):
    sums = exact(x) @ exact(weight).T + (0.0 if bias is None else exact(bias))
    return activate(sums, activation, **options) + (0.0 if residual is None else exact(residual))


def to_fp8(values, dtype, scale=1.0):
    largest = torch.finfo(dtype).max
    return (values.float() / scale).clamp(-largest, largest).to(dtype)


def int8_rows(x):
    """The codes and the scales of an int8 cache. Both divisions are in f32."""
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    return (x.float() / scales).nan_to_num().round().to(torch.int8), scales[..., 0]


class Attended(NamedTuple):
    out: torch.Tensor
    log_sum_exp: torch.Tensor
    # To bound rounding errors: Σ |weight · value|, √Σ (weight · value)², and the weighted mean size
    # of the terms that each logit was summed from.
    magnitude: torch.Tensor
    spread: torch.Tensor
    terms: torch.Tensor


def _shown(
    positions,
    key_count,
    kv_heads,
    pattern_block,
    local_blocks=0,
    vertical_stride=1,
    first_phase=0,
    head_phase=0,
    kv_head_phase=0,
):
    """`[heads, queries, keys]`: what a block pattern shows."""
    blocks = torch.arange(key_count) // pattern_block
    phases = first_phase + torch.arange(len(kv_heads)) * head_phase + kv_heads * kv_head_phase
    local = blocks > positions.clamp(min=0)[:, None] // pattern_block - local_blocks
    return local | ((blocks + phases[:, None, None]) % vertical_stride == 0)


def attention(
    query,
    keys,
    values,
    scale,
    causal=True,
    window=0,
    window_behind_only=False,
    soft_cap=0.0,
    alibi_slopes=None,
    sinks=None,
    head_mapping=None,
    **pattern,
):
    """One request, from `[tokens, heads, size]` tensors."""
    query, keys, values = exact(query), exact(keys), exact(values)
    kv_heads = torch.arange(query.shape[1]) // max(query.shape[1] // keys.shape[1], 1)
    if head_mapping is not None:
        kv_heads, keys, values = head_mapping, keys[:, head_mapping], values[:, head_mapping]
    groups = (keys.shape[1], query.shape[1] // keys.shape[1])

    def dots(left, right):
        return torch.einsum("qhgd,khd->hgqk", left.unflatten(1, groups), right).flatten(0, 1)

    def mix(weights, rows):
        return torch.einsum("hgqk,khd->qhgd", weights.unflatten(0, groups), rows).flatten(1, 2)

    logits = scale * dots(query, keys)
    terms = abs(scale) * dots(query.abs(), keys.abs())
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    positions = torch.arange(len(keys) - len(query), len(keys), device=keys.device)
    distance = torch.arange(len(keys), device=keys.device) - positions[:, None]
    if alibi_slopes is not None:
        logits = logits + exact(alibi_slopes)[:, None, None] * distance
    reach = -distance if window_behind_only else distance.abs()
    hidden = (distance > 0) & causal | (reach >= window) & (window > 0)
    if pattern:
        hidden = hidden | ~_shown(positions, len(keys), kv_heads, **pattern)
    logits = logits.masked_fill(hidden, -math.inf)
    total = logits.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(exact(sinks)[:, None, None])
    weights = (logits - total).exp().masked_fill(hidden, 0.0)
    out, magnitude = (mix(weights, v) for v in (values, values.abs()))
    spread = mix(weights.square(), values.square()).sqrt()
    terms = (weights * (terms + logits.abs().nan_to_num(posinf=0))).sum(-1)
    return Attended(out, total.squeeze(-1).T, magnitude, spread, terms.T)


E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def nvfp4_scale_offsets(rows, blocks, device="cpu"):
    """Where in the flat scales each of `rows`, a range, has each of its `blocks`."""
    row = torch.arange(rows.start, rows.stop, device=device)[:, None]
    block, tiles_across = torch.arange(blocks, device=device), math.ceil(blocks / 4)
    tile = row // 128 * tiles_across + block // 4
    return 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + block % 4


def nvfp4_codes(data):
    """The values of the codes, before any scale."""
    codes = torch.stack((data & 15, data >> 4), -1).flatten(-2).long()
    return torch.tensor(E2M1 + [-each for each in E2M1], device=data.device).double()[codes]


def quantize_latent(key):
    """Returns the values, the rope and the scale bytes. It searches for each exponent."""
    tiles = exact(key[:, :448]).unflatten(1, (7, 64))
    floor = float(torch.tensor(1e-8, dtype=torch.float32))
    limits = torch.tensor([448 * 2.0**e for e in range(-127, 128)], dtype=torch.float64)
    scales = torch.searchsorted(limits, tiles.abs().amax(2).clamp(min=floor))
    values = (tiles * 448 / limits[scales].unsqueeze(2)).float().to(torch.float8_e4m3fn)
    return values.flatten(1), key[:, 448:], scales.to(torch.uint8)


def survivors(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0, rank_ties=False):
    """Which tokens of one row a filter keeps, by sorting."""
    logits = exact(logits).nan_to_num(nan=-math.inf, neginf=-math.inf, posinf=3.4e38)
    if temperature == 0 or logits.max() == -math.inf:
        return torch.arange(len(logits)) == logits.argmax()
    ordered, order = logits.sort(stable=True, descending=rank_ties)
    if rank_ties:
        ordered, order = ordered.flip(0), order.flip(0)
    weights = ((ordered - ordered[-1]) / temperature).exp()
    kept = (ordered > -math.inf) & (weights >= min_p)
    if 0 < top_k < len(logits):
        kept &= ordered >= ordered[-top_k]
        kept[:-top_k] &= not rank_ties
    if top_p < 1:
        mass = (weights * kept).cumsum(0)
        kept &= mass > (1 - top_p) * mass[-1]
        kept[-1] = True
    return torch.empty_like(kept).index_put_((order,), kept)


def penalize(logits, generated, prompt, repetition, frequency, presence):
    """One row, from lists of token ids."""
    out = exact(logits).clone()
    for token in {*generated, *prompt} - {-1}:
        out[token] = out[token] / repetition if out[token] > 0 else out[token] * repetition
        out[token] -= frequency * generated.count(token) + presence * (token in generated)
    return out
