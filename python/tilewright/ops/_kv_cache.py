from torch import Tensor

from tilewright.ops._define import Written, op
from tilewright.ops._types import Layout


@op
def write_kv_cache(
    key_cache: Written,
    value_cache: Written,
    key: Tensor,
    value: Tensor,
    slots: Tensor,
    *,
    layout: Layout = "rows",
    key_scale: float = 1.0,
    value_scale: float = 1.0,
    key_slot_scales: Written | None = None,
    value_slot_scales: Written | None = None,
) -> None:
    """Store token t of `key` and `value` `[tokens, kv_heads, head_size]` at `slots[t]`.

    Caches are `[pages, kv_heads, page_size, head_size]`, and a slot is page · page_size + offset.
    A negative slot is skipped; of equal slots the last wins. An fp8 cache stores value / scale.

    With `layout="rows"` the first three strides are free, so an NHD cache is a transposed view.
    `"packed"` is faster to read; its last two dimensions are contiguous, in a private order.

    Keys of five dimensions mean vLLM's classic caches: `[pages, kv_heads, head_size / x, page_size,
    x]`, where x elements are 16 bytes, and values `[pages, kv_heads, head_size, page_size]`.

    int8 caches come with slot scales, f32 `[pages, kv_heads, page_size]`. Each row gets the scale
    s = max |x| / 127 there, and is stored as round(x / s).

    Keys of five dimensions mean vLLM's classic caches, which are contiguous within a head:
    `[pages, kv_heads, head_size / x, page_size, x]`, where x elements are 16 bytes, and values
    `[pages, kv_heads, head_size, page_size]`.
    """


@op
def map_slots(
    slots: Written, positions: Tensor, page_table: Tensor, query_starts: Tensor, page_size: int
) -> None:
    """slots[t] = the slot of `positions[t]` in the pages of t's request.

    Request r owns tokens `query_starts[r]` up to `query_starts[r + 1]`, and row r of `page_table`.
    Other entries of `slots` are left alone. A negative position or page gives -1.
    """
