"""vLLM's sampling ops. Draws have its distributions, but come from our generator."""

import numpy as np
import torch
from torch import Tensor

from tilewright import ops
from tilewright.integrations.vllm.ops._table import Array, Table, on_arrays, spread

KERNELS = Table()


def _draw(logits: Tensor, seeds: Tensor, steps: Tensor, temperature: Tensor | None) -> Tensor:
    tokens = torch.empty(len(logits), dtype=torch.int64)
    dense = logits if logits.stride(-1) == 1 else logits.contiguous()
    ops.sample(tokens, dense, seeds, steps, temperature=temperature)
    return tokens


@KERNELS.op("(Tensor! logits, Tensor? k, Tensor? p) -> ()")
def cpu_topk_topp_exact(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    share = None if p is None else p.clamp(max=1)  # Above 1 is off.
    ops.filter_logits(logits, logits, top_k=k, top_p=share, rank_ties=True)


@KERNELS.op("(Tensor logits) -> Tensor")
def greedy_argmax(logits: Tensor) -> Tensor:
    unused = torch.zeros(len(logits), dtype=torch.int64)
    return _draw(logits, unused, unused, torch.zeros(len(logits)))


@KERNELS.op("(Tensor logits, Tensor seeds) -> Tensor")
def fused_gumbel_argmax(logits: Tensor, seeds: Tensor) -> Tensor:
    return _draw(logits, seeds, torch.zeros_like(seeds), None)


@KERNELS.op(
    "(Tensor logits, Tensor expanded_idx_mapping, Tensor temperature, Tensor seeds, "
    "Tensor positions, bool apply_temperature, bool is_drafting, bool use_fp64) -> Tensor"
)
def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    divides: bool,
    is_draft: bool,
    _: bool,
) -> Tensor:
    """A temperature of 0, or a negative slot, is greedy whether or not the others divide."""
    temperature = temperatures[slots] * (slots >= 0)
    steps = ~positions if is_draft else positions  # A draft must not share its verifier's draw.
    return _draw(logits, seeds[slots], steps, temperature if divides else temperature.sign())


@KERNELS.op(
    "(Tensor(a0!) logits, Tensor expanded_idx_mapping, Tensor positions, "
    "Tensor num_allowed_token_ids, Tensor allowed_token_ids, Tensor num_logit_bias, "
    "Tensor logit_bias_token_ids, Tensor logit_bias, Tensor min_lens, Tensor num_stop_token_ids, "
    "Tensor restore_when_all_masked, Tensor stop_token_ids, bool check_all_masked_rows) -> ()"
)
@on_arrays
def apply_logit_bias_cpu(
    logits: Array,
    slots: Array,
    positions: Array,
    allowed_counts: Array,
    allowed: Array,
    bias_counts: Array,
    biased: Array,
    biases: Array,
    min_lengths: Array,
    stop_counts: Array,
    may_stop_early: Array,
    stops: Array,
    checks_rows: bool,
) -> None:
    """Keeps only allowed tokens, adds biases, and bars stop tokens from too short requests."""
    rows, ranks = spread(allowed_counts[slots])
    cells = rows, allowed[slots[rows], ranks]
    kept = logits[cells]
    logits[allowed_counts[slots] > 0] = -np.inf
    logits[cells] = kept

    rows, ranks = spread(bias_counts[slots])
    np.add.at(logits, (rows, biased[slots[rows], ranks]), biases[slots[rows], ranks])

    rows, ranks = spread(stop_counts[slots] * (positions + 1 < min_lengths[slots]))
    cells = rows, stops[slots[rows], ranks]
    kept = logits[cells]
    logits[cells] = -np.inf
    if checks_rows:  # A grammar may have left nothing but stop tokens.
        stuck = (may_stop_early[slots] != 0) & (logits.max(1) == -np.inf)
        logits[cells] = np.where(stuck[rows], kept, -np.inf)
