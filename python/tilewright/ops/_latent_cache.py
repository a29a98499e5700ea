from torch import Tensor

from tilewright.ops._define import Written, op


@op
def quantize_latent(values: Written, rope: Written, scales: Written, key: Tensor) -> None:
    """Quantise bf16 `key` `[tokens, 512]` for DeepSeek-V4's K cache.

    The first 448 channels go to e4m3 `values`, in 7 tiles of 64. A tile's byte in `scales`
    `[tokens, 7]` is e + 127, for the least e with 448 · 2^e ≥ max(max |x|, 1e-8), and it stores
    x · 2^-e. The last 64 channels are copied to `rope`.
    """


@op
def store_latent(
    cache: Written, values: Tensor, rope: Tensor, scales: Tensor, slots: Tensor, page_size: int
) -> None:
    """Store token t of what `quantize_latent` made at `slots[t]`: page · page_size + offset.

    A negative slot is skipped; a slot that is named twice holds either token, or parts of both.

    `cache` is uint8 `[pages, 584 · page_size or more]`. A page holds 576 bytes for each token, its
    values and then its rope, and after all those 8 bytes for each, of which 7 are its scales.
    """


@op
def write_latent_cache(cache: Written, key: Tensor, slots: Tensor, page_size: int) -> None:
    """`quantize_latent` and `store_latent` in one pass."""
