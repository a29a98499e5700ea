from torch import Tensor

from tilewright.ops._define import Written, WrittenList, op


@op
def copy_pages(caches: WrittenList, pairs: Tensor, *, sources: list[Tensor] | None = None) -> None:
    """For each row (s, d) of `pairs`, copy page s to page d in each of `caches`.

    With `sources`, page s comes from the source of each cache. A cache is `[pages, ...]`, and each
    page is one run of bytes, which are copied as they are.

    Caches and sources may be on a GPU or on the host, each list as a whole. `pairs` is on the host,
    or on the GPU if both lists are. Of equal destinations the last wins, and within a cache no
    destination may also be a source. Pairs on a GPU must keep to distinct destinations.
    """


@op
def transpose_pages(caches: WrittenList, pages: Tensor, rows: int, columns: int) -> None:
    """Rewrite `pages` of each cache from `[rows, columns, rest]` to `[columns, rows, rest]`.

    It works in place. `pages` are distinct, and are with the caches or on the host.
    """


@op
def advance_requests(
    tokens: Written,
    positions: Written,
    slots: Written,
    key_counts: Written,
    sampled: Tensor,
    page_table: Tensor,
    page_size: int,
    *,
    pages: Written | None = None,
    page_starts: Written | None = None,
    page_counts: Written | None = None,
    last_counts: Written | None = None,
) -> None:
    """Ready a decode step, from the tokens that the last one `sampled`.

    Request r, with p = `key_counts[r]`, gets the token `sampled[r]`, the position p, that
    position's slot in row r of `page_table`, and the key count p + 1. Later rows of `tokens` and
    `positions` become 0, and those of `slots` -1.

    The other four, all or none, receive the pages as the one list that `paged_attention` can take:
    request r has `page_counts[r]` of `pages` from `page_starts[r]` on, with `last_counts[r]` keys
    in the last. Entries of `page_starts` after the requests' get the total.
    """


@op
def mask_vocabulary(
    out: Written,
    outside: Written,
    ids: Tensor,
    start: int,
    end: int,
    *,
    padding: int = 0,
    added_start: int = 0,
    added_end: int = 0,
) -> None:
    """out = the row of each of `ids` in one shard of an embedding table, or 0 if it is `outside`.

    The shard has the ids from `start` up to `end`, then `padding` unused rows, and then the ids
    from `added_start` up to `added_end`. `outside` is bool, and `out` may be `ids`.
    """
