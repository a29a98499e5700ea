"""The type of an NVFP4 output."""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["FP4Tensor"]


class FP4Tensor:
    """uint8 `data` (two codes a byte), and their e4m3 `scale` from row `scale_start_index`."""

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        scale_start_index: int = 0,
        original_shape: Sequence[int] | None = None,
    ) -> None:
        if data.dtype is not torch.uint8:
            raise ValueError(f"FP4Tensor: `data` must be uint8, got {data.dtype}")
        if scale.dtype is not torch.float8_e4m3fn:
            raise ValueError(f"FP4Tensor: `scale` must be float8_e4m3fn, got {scale.dtype}")
        rows, tokens = len(scale), len(data)
        if rows % 128:
            raise ValueError(f"FP4Tensor: `scale` must have a multiple of 128 rows, got {rows}")
        if not 0 <= scale_start_index < max(rows, 1) or scale_start_index + tokens > rows:
            raise ValueError(
                f"FP4Tensor: `scale_start_index` must leave room for {tokens} tokens in the {rows} "
                f"rows of `scale`, got {scale_start_index}"
            )
        if original_shape is not None:
            *leading, last = original_shape
            if data.shape != (*leading, (last + 1) // 2):
                raise ValueError(
                    f"FP4Tensor: `original_shape` must be {list(data.shape)} with the last size "
                    f"doubled, got {list(original_shape)}"
                )
        self.data = data
        self.scale = scale
        self.scale_start_index = scale_start_index
        self.original_shape = original_shape
        self.dtype = "nvfp4"
