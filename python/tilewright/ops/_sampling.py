from torch import Tensor

from tilewright.ops._define import Written, op


@op
def filter_logits(
    out: Written,
    logits: Tensor,
    *,
    temperature: Tensor | None = None,
    min_p: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    rank_ties: bool = False,
) -> None:
    """Copy `logits` `[requests, vocabulary]` to `out`, with -inf for each token that is dropped.

    Each option is `[requests]`, and they apply in this order. `temperature` divides the logits for
    the steps that follow; 0 keeps only the first best token. `min_p` drops tokens less probable
    than that share of the best one. `top_k` drops tokens below the k-th best, so ties stay; k ≤ 0
    is off. `top_p` drops the least probable tokens, lowest index first, while their mass is at
    most 1 - p. NaN counts as -inf, one best token always survives, and `out` may be `logits`.

    `rank_ties` ranks equal logits by index, lowest best, for both cuts, so `top_k` keeps k.
    """


@op
def sample(
    tokens: Written,
    logits: Tensor,
    seeds: Tensor,
    steps: Tensor,
    *,
    temperature: Tensor | None = None,
    min_p: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    rank_ties: bool = False,
) -> None:
    """Draw `tokens[r]` from the softmax of what `filter_logits` would keep of row r.

    The draw depends on that row, `seeds[r]` and `steps[r]` alone. Pass a new step, such as the
    position, for each token of a request.
    """


@op
def apply_penalties(
    logits: Written,
    generated_tokens: Tensor,
    *,
    prompt_tokens: Tensor | None = None,
    repetition: Tensor | None = None,
    frequency: Tensor | None = None,
    presence: Tensor | None = None,
) -> None:
    """Lower, in place, the logits of tokens that each request has already seen.

    Token lists are `[requests, any length]`, padded with negative ids; penalties are `[requests]`.
    `repetition` divides a positive logit and multiplies a negative one, prompt included. Then
    `frequency` is subtracted for each time that a token was generated, and `presence` once.
    """
