from torch import Tensor

from tilewright.ops._define import Written, op


@op
def rotary(
    query: Written,
    key: Written | None,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    head_size: int = 0,
    interleaved: bool = False,
    channel_offset: int = 0,
    inverse: bool = False,
    position_offsets: Tensor | None = None,
) -> None:
    """Rotate `query` and `key` in place.

    Both are `[..., heads, head_size]`, or `[..., heads · head_size]` with `head_size` given, where
    `[...]` is the shape of `positions`. Row p of `cos_sin` `[max_position, r]` holds r/2 cosines,
    then r/2 sines; a token uses the row of its position plus its `position_offsets` entry.

    The r channels from `channel_offset` on are rotated. Channel i pairs with i + r/2 (NeoX), or
    2i with 2i + 1 if `interleaved` (GPT-J). `inverse` rotates by the opposite angle.
    """
