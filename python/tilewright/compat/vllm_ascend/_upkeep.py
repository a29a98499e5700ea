"""Moves of cache blocks, the vocabulary mask, and tensors that own nothing."""

import torch
from torch import Tensor

from tilewright import ops


def swap_blocks(x: Tensor, y: Tensor, z: Tensor) -> None:
    """y[z[i, 1]] = x[z[i, 0]], as raw bytes."""
    ops.copy_pages([y], z, sources=[x])


def transpose_kv_cache_by_block(
    kCache: list[Tensor],  # noqa: N803
    vCache: list[Tensor],  # noqa: N803
    blockIDs: Tensor,  # noqa: N803
    blockSize: int,  # noqa: N803
    headNum: int,  # noqa: N803
    headDim: int,  # noqa: N803
    splitNum: int,  # noqa: N803
    layerNum: int,  # noqa: N803
) -> None:
    """Rewrites the blocks from `[splitNum, blockSize, rest]` to `[blockSize, splitNum, rest]`."""
    op, block = "transpose_kv_cache_by_block", (blockSize, headNum, headDim)
    if splitNum < 1 or headNum % splitNum != 0:
        raise ValueError(f"{op}: `splitNum` must divide the {headNum} heads, got {splitNum}")
    for name, caches in (("kCache", kCache), ("vCache", vCache)):
        if len(caches) != layerNum:
            raise ValueError(f"{op}: `{name}` must have {layerNum} layers, got {len(caches)}")
        for cache in caches:
            if cache.shape[1:] != block:
                raise ValueError(
                    f"{op}: `{name}` must have blocks of {list(block)}, got {list(cache.shape[1:])}"
                )
    ops.transpose_pages([*kCache, *vCache], blockIDs, splitNum, blockSize)


def get_masked_input_and_mask(
    input: Tensor,
    org_vocab_start_index: int,
    org_vocab_end_index: int,
    num_org_vocab_padding: int,
    added_vocab_start_index: int,
    added_vocab_end_index: int,
) -> tuple[Tensor, Tensor]:
    """Returns each id's row in this shard of the embeddings, and whether it has none."""
    masked, mask = input.new_empty(input.shape), input.new_empty(input.shape, dtype=torch.bool)
    ops.mask_vocabulary(
        masked,
        mask,
        input,
        org_vocab_start_index,
        org_vocab_end_index,
        padding=num_org_vocab_padding,
        added_start=added_vocab_start_index,
        added_end=added_vocab_end_index,
    )
    return masked, mask


def weak_ref_tensor(input: Tensor) -> Tensor:
    """A view that does not keep the memory alive."""
    owner = input.untyped_storage()
    # PyTorch has no public way to wrap an address. Its own CUDA graphs use this one.
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), input.device, owner.nbytes()
    )
    return input.new_empty(0).set_(storage, input.storage_offset(), input.shape, input.stride())
