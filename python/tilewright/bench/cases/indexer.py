"""DeepSeek-V3.2's lightning indexer. Our keys are in shuffled pages, and PyTorch's are not."""

from functools import partial

import torch
from torch import Tensor

from tilewright import ops
from tilewright.bench.case import Builders, Call, Case, Setup, rotating
from tilewright.compat import vllm_ascend

_HEADS, _SIZE, _KEYS, _COUNT, _PAGE_SIZE = 64, 128, 32768, 2048, 64


def _scores(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    batch, tokens = query.shape[:2]
    dots: Tensor = (query.flatten(1, 2) @ keys.mT).unflatten(1, (tokens, _HEADS)).relu_()
    if torch.compiler.is_compiling():  # Inductor fuses this with the relu.
        scores = (dots * weights[..., None]).sum(2)
    else:
        scores = (weights[:, :, None] @ dots).view(batch, tokens, _KEYS)
    if tokens > 1:
        later = torch.ones(tokens, tokens, dtype=torch.bool, device=keys.device).triu(1)
        scores[..., -tokens:].masked_fill_(later, -torch.inf)
    return scores


def _top(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    return _scores(query, weights, keys).topk(_COUNT).indices


def _indexer(setup: Setup, batch: int, tokens: int, is_int8: bool) -> Case:
    """PyTorch's integer product is no faster, so it is given the same values as 16-bit floats."""
    query = setup.random(batch, tokens, _HEADS, _SIZE, scale=25).round().clamp(-127, 127)
    keys = setup.random(batch, _KEYS, _SIZE, scale=25).round().clamp(-127, 127)
    weights = setup.random(batch, tokens, _HEADS, scale=0.01)
    dtype = torch.int8 if is_int8 else setup.dtype
    table = torch.randperm(batch * _KEYS // _PAGE_SIZE)
    pages = keys.to(dtype).view(-1, _PAGE_SIZE, _SIZE)[table.argsort()]
    table, counts = table.view(batch, -1).int(), torch.full((batch,), _KEYS, dtype=torch.int32)
    codes, out = query.to(dtype), torch.empty(batch * tokens, _COUNT, dtype=torch.int32)
    copies = [pages.clone() for _ in range(setup.copy_count(pages.nbytes))]
    query_scales = torch.ones(batch * tokens, _HEADS).half() if is_int8 else None
    key_scales = torch.ones(pages.shape[:2]).half() if is_int8 else None
    select = partial(
        ops.select_keys,
        out,
        codes.flatten(0, 1),
        weights.flatten(0, 1),
        page_table=table,
        key_counts=counts,
        query_scales=query_scales,
        key_scales=key_scales,
    )
    ours: dict[str, Call] = {"ops": rotating(select, copies)}
    if not is_int8:
        adapter = partial(
            vllm_ascend.npu_lightning_indexer,
            codes,
            weights=weights,
            actual_seq_lengths_key=counts,
            block_table=table,
            layout_key="PA_BSND",
        )
        ours["adapter"] = rotating(adapter, [each.unsqueeze(2) for each in copies])
    plain = [keys.clone() for _ in range(setup.copy_count(keys.nbytes))]
    peers: dict[str, Call] = {"torch": rotating(partial(_top, query, weights), plain)}
    if setup.compile_peers:
        torch.compiler.reset()
        compiled = torch.compile(_top, dynamic=False)
        peers["torch.compile"] = rotating(partial(compiled, query, weights), plain)

    def check() -> None:
        select(pages)
        scores = _scores(query[-1:, -1:].float(), weights[-1:, -1:].float(), keys[-1:].float())[
            0, 0
        ]
        if not torch.allclose(
            scores[out[-1].long()], scores.topk(_COUNT).values, 0, 2e-3 * float(scores.abs().max())
        ):
            raise RuntimeError("the result is wrong: it disagrees with topk")

    return Case(ours, peers, check, pages.nbytes, 2 * batch * tokens * _HEADS * _SIZE * _KEYS)


def cases(setup: Setup) -> Builders:
    sizes = [(1, 1), (16, 1), *([(64, 1), (1, 1024)] if setup.on_gpu else [(1, 64)])]
    return {
        f"indexer {'int8 ' * is_int8}{batch}x{tokens}x32k": partial(
            _indexer, setup, batch, tokens, is_int8
        )
        for is_int8 in (False, True)
        for batch, tokens in sizes
    }
