"""FlashInfer's paged attention, with the signatures of its release 0.5.2."""

from tilewright.compat.flashinfer import decode, prefill, utils
from tilewright.compat.flashinfer._wrappers import (
    BatchAttentionWithAttentionSinkWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
)

__all__ = [
    "BatchAttentionWithAttentionSinkWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "decode",
    "prefill",
    "utils",
]
