"""Latent attention (MLA) and sparse attention, at DeepSeek's sizes, with keys from DRAM."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tilewright import ops
from tilewright.bench.case import Builders, Call, Case, Setup, assert_close, rotating
from tilewright.compat import vllm_cpu

_VALUE, _KEY = 512, 576
_SCALE = _KEY**-0.5
_CONTEXT, _SELECTED = 32768, 2048
_PAGE_SIZE = 64
_PACKED_TOKEN_BYTES = 584


def _by_products(query: Tensor, keys: Tensor) -> Tensor:
    """From `[batch, heads, size]` and `[batch, keys, size]`."""
    weights: Tensor = (query @ keys.mT * _SCALE).softmax(-1)
    return weights @ keys[..., :_VALUE]


def _by_sdpa(query: Tensor, keys: Tensor) -> Tensor:
    """The fused kernels want values as wide as keys."""
    rows = keys.unsqueeze(1)
    return scaled_dot_product_attention(query.unsqueeze(1), rows, rows, scale=_SCALE)[
        :, 0, :, :_VALUE
    ]


def _pytorch(
    setup: Setup, query: Tensor, keys_of: Callable[[Tensor], Tensor], operands: list[Tensor]
) -> dict[str, Call]:
    def by_products(operand: Tensor) -> Tensor:
        return _by_products(query, keys_of(operand))

    peers = {
        "torch": rotating(by_products, operands),
        "torch SDPA": rotating(lambda operand: _by_sdpa(query, keys_of(operand)), operands),
    }
    if setup.compile_peers:
        torch.compiler.reset()
        peers["torch.compile"] = rotating(torch.compile(by_products, dynamic=False), operands)
    return peers


def _decode(setup: Setup, heads: int, batch: int, page_size: int, keys: int = 4096) -> Case:
    query = setup.random(batch, heads, _KEY)
    out = query.new_empty(batch, heads, _VALUE)
    cache = setup.random(batch * keys // page_size, page_size, _KEY)
    caches = [cache.clone() for _ in range(setup.copy_count(cache.nbytes))]
    table = torch.randperm(len(cache), dtype=torch.int32).view(batch, -1)
    counts = torch.full((batch,), keys, dtype=torch.int32)

    def attend(pair: tuple[Tensor, Tensor]) -> None:
        ops.paged_attention(out, query, *pair, table, None, counts)

    def through(decode: Callable[..., None]) -> Call:
        return rotating(lambda each: decode(out, query, each, _SCALE, table, counts), caches)

    ours = {
        "ops": rotating(attend, [(each[:, None], each[:, None, :, :_VALUE]) for each in caches])
    }
    peers = _pytorch(
        setup, query, lambda rows: rows, [each.view(batch, keys, _KEY) for each in caches]
    )
    if not setup.on_gpu:
        ours["adapter"] = through(vllm_cpu.mla_decode_kvcache)
        if setup.vllm is not None:
            peers["vLLM"] = through(setup.vllm.mla_decode_kvcache)

    def check() -> None:
        ours["ops"]()
        assert_close(
            out[-2:], _by_products(query[-2:].float(), cache[table[-2:]].flatten(1, 2).float())
        )

    return Case(ours, peers, check, cache.nbytes, 2 * batch * heads * keys * (_KEY + _VALUE))


def _selections(setup: Setup, tokens: int, token_bytes: int) -> tuple[int, list[Tensor]]:
    """A number of slots, and sets of indices in which each token selects from one context."""
    contexts = setup.copy_count(_CONTEXT * token_bytes)
    sets = setup.copy_count(tokens * _SELECTED * token_bytes)
    positions = torch.rand(sets * tokens, _CONTEXT).topk(_SELECTED).indices
    slots = positions + (torch.arange(sets * tokens) % contexts * _CONTEXT).unsqueeze(1)
    return contexts * _CONTEXT, list(slots.int().split(tokens))


def _sparse(setup: Setup, heads: int, tokens: int) -> Case:
    query = setup.random(tokens, heads, _KEY)
    out = query.new_empty(tokens, heads, _VALUE)
    token_bytes = _KEY * query.itemsize
    slots, selections = _selections(setup, tokens, token_bytes)
    rows = setup.random(_CONTEXT, _KEY).repeat(slots // _CONTEXT, 1)
    cache = rows.view(-1, _PAGE_SIZE, _KEY)
    attend = partial(ops.sparse_attention, out, query, cache, cache[..., :_VALUE])

    def gather(indices: Tensor) -> Tensor:
        return rows.index_select(0, indices.flatten()).view(tokens, _SELECTED, _KEY)

    def check() -> None:
        attend(selections[0])
        assert_close(out, _by_products(query.float(), gather(selections[0]).float()))

    ours, peers = {"ops": rotating(attend, selections)}, _pytorch(setup, query, gather, selections)
    keys = tokens * _SELECTED
    return Case(ours, peers, check, keys * token_bytes, 2 * heads * keys * (_KEY + _VALUE))


def _packed(setup: Setup, heads: int, tokens: int) -> Case:
    query = setup.random(tokens, heads, _VALUE)
    out = torch.empty_like(query)
    slots, selections = _selections(setup, tokens, _PACKED_TOKEN_BYTES)
    key = torch.randn(_CONTEXT, _VALUE, dtype=torch.bfloat16)
    planes = (torch.empty(_CONTEXT, 448, dtype=torch.float8_e4m3fn), key[:, 448:].clone())
    scales = torch.empty(_CONTEXT, 7, dtype=torch.uint8)
    ops.quantize_latent(*planes, scales, key)
    pages = torch.zeros(_CONTEXT // _PAGE_SIZE, (_PAGE_SIZE + 1) * 576, dtype=torch.uint8)
    ops.store_latent(pages, *planes, scales, torch.arange(_CONTEXT), _PAGE_SIZE)
    pages = pages.repeat(slots // _CONTEXT, 1)
    attend = partial(
        ops.sparse_attention, out, query, pages, None, scale=_SCALE, page_size=_PAGE_SIZE
    )

    def gather(indices: Tensor) -> Tensor:
        page, offset = indices // _PAGE_SIZE, indices % _PAGE_SIZE
        data = pages.view(len(pages), -1, 576)[page, offset]
        exponents = pages[:, 576 * _PAGE_SIZE :].view(len(pages), -1, 8)[page, offset, :7]
        codes = data[..., :448].view(torch.float8_e4m3fn).to(setup.dtype).unflatten(-1, (7, 64))
        values = codes * (exponents.to(setup.dtype) - 127).exp2().unsqueeze(-1)
        return torch.cat(
            [values.flatten(-2), data[..., 448:].view(torch.bfloat16).to(setup.dtype)], -1
        )

    def check() -> None:
        attend(selections[0])
        assert_close(out, _by_products(query.float(), gather(selections[0]).float()))

    ours, peers = {"ops": rotating(attend, selections)}, _pytorch(setup, query, gather, selections)
    keys = tokens * _SELECTED
    return Case(ours, peers, check, keys * _PACKED_TOKEN_BYTES, 4 * heads * keys * _VALUE)


def cases(setup: Setup) -> Builders:
    batches, page_sizes = ((1, 16, 128), (64, 16)) if setup.on_gpu else ((1, 16), (16,))
    builders: Builders = {}
    for heads in (16, 128):
        for batch in batches:
            for page_size in page_sizes:
                name = f"MLA {batch}x4096, {heads} heads, pages of {page_size}"
                builders[name] = partial(_decode, setup, heads, batch, page_size)
    for kind, build in (("sparse", _sparse), ("packed", _packed)):
        for heads in (16, 128):
            for tokens in (1, 16, 256) if setup.on_gpu else (1, 16):
                name = f"{kind} {tokens}x2048 of 32768, {heads} heads"
                builders[name] = partial(build, setup, heads, tokens)
    return builders
