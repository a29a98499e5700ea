"""Top-k and top-p over Qwen's vocabulary of f32 logits."""

from functools import partial

import torch
from torch import Tensor

from tilewright import ops
from tilewright.bench.case import Builders, Call, Case, Setup
from tilewright.compat import vllm_ascend

_VOCABULARY = 151936
_TOP_P = 0.9


def _by_sorting(logits: Tensor, top_k: int) -> Tensor:
    ordered, order = logits.sort()
    if top_k:
        ordered.masked_fill_(ordered < ordered[:, -top_k, None], -torch.inf)
    ordered.masked_fill_(ordered.softmax(-1).cumsum(-1) <= 1 - _TOP_P, -torch.inf)
    return torch.empty_like(logits).scatter_(-1, order, ordered)


def _best_of_topk(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    best, tokens = logits.topk(top_k)
    probabilities = best.softmax(-1)
    return best.masked_fill_(probabilities.cumsum(-1) - probabilities >= _TOP_P, -torch.inf), tokens


def _filter_by_topk(logits: Tensor, top_k: int) -> Tensor:
    best, tokens = _best_of_topk(logits, top_k)
    return torch.full_like(logits, -torch.inf).scatter_(-1, tokens, best)


def _sample_by_topk(logits: Tensor, top_k: int) -> Tensor:
    best, tokens = _best_of_topk(logits, top_k)
    return tokens.gather(-1, best.softmax(-1).multinomial(1))


def _sampling(batch: int, top_k: int, draws: bool) -> Case:
    logits = 3 * torch.randn(batch, _VOCABULARY)
    out, tokens, seeds = torch.empty_like(logits), torch.arange(batch), torch.arange(batch)
    k, p = torch.full((batch,), top_k), torch.full((batch,), _TOP_P)
    ours: dict[str, Call]
    peers: dict[str, Call]
    if draws:
        ours = {"ops": lambda: ops.sample(tokens, logits, seeds, seeds, top_k=k, top_p=p)}
        peers = {"sort": lambda: _by_sorting(logits, top_k).softmax(-1).multinomial(1)}
    else:
        ours = {
            "ops": lambda: ops.filter_logits(out, logits, top_k=k, top_p=p),
            "adapter": lambda: vllm_ascend.npu_apply_top_k_top_p(logits, p, k),
        }
        peers = {"sort": lambda: _by_sorting(logits, top_k)}
    if top_k:
        peers["torch.topk"] = partial(_sample_by_topk if draws else _filter_by_topk, logits, top_k)

    def check() -> None:
        ours["ops"]()
        kept = _by_sorting(logits.double(), top_k).isfinite()
        # Rounding may move a cut by a token.
        wrong = ~kept[seeds, tokens] if draws else (kept != out.isfinite()).sum(-1) > 1
        if wrong.any():
            raise RuntimeError("the result is wrong: it disagrees with sorting")

    return Case(ours, peers, check)


def cases(setup: Setup) -> Builders:
    return {
        f"{verb} {label} {batch}x152k": partial(_sampling, batch, top_k, verb == "sample")
        for verb in ("filter", "sample")
        for label, top_k in (("top-k/top-p", 50), ("top-p", 0))
        for batch in (1, 64 if setup.on_gpu else 16)
    }
