"""SGLang's K cache for DeepSeek-V4."""

from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from tilewright import ops

__all__ = ["NopeFp8RopeBf16Pack", "SetKAndS", "quant_to_nope_fp8_rope_bf16_pack_triton"]


@dataclass
class NopeFp8RopeBf16Pack:
    """Quantised tokens, as `ops.quantize_latent` describes them."""

    k_nope_fp8: Tensor
    k_rope_bf16: Tensor
    scale_k_nope_ue8m0: Tensor

    def slice_pack(self, _slice: slice | Tensor) -> Self:
        """The same tokens of all three tensors."""
        return type(self)(
            self.k_nope_fp8[_slice], self.k_rope_bf16[_slice], self.scale_k_nope_ue8m0[_slice]
        )


def quant_to_nope_fp8_rope_bf16_pack_triton(k_bf16: Tensor) -> NopeFp8RopeBf16Pack:
    """Quantises bf16 `[tokens, 512]`."""
    tokens = k_bf16.shape[:1]
    values = k_bf16.new_empty((*tokens, 448), dtype=torch.float8_e4m3fn)
    rope = k_bf16.new_empty((*tokens, 64))
    scales = k_bf16.new_empty((*tokens, 7), dtype=torch.uint8)
    dense = k_bf16 if k_bf16.stride()[-1:] == (1,) else k_bf16.contiguous()
    ops.quantize_latent(values, rope, scales, dense)
    return NopeFp8RopeBf16Pack(values, rope, scales)


class _Pool(Protocol):
    @property
    def page_size(self) -> int: ...


class SetKAndS:
    @classmethod
    def execute(
        cls, pool: _Pool, buf: Tensor, loc: Tensor, nope_fp8_rope_bf16_pack: NopeFp8RopeBf16Pack
    ) -> None:
        """Stores token t of the pack at location `loc[t]` of `buf`, unless that is negative."""
        pack = nope_fp8_rope_bf16_pack
        ops.store_latent(
            buf, pack.k_nope_fp8, pack.k_rope_bf16, pack.scale_k_nope_ue8m0, loc, pool.page_size
        )
