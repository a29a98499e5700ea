"""The layouts of queries and keys that the sparse ops share."""

from torch import Tensor

_RANKS = {"BSND": 4, "TND": 3, "PA_BSND": 4}


def require(op: str, holds: bool, name: str, expected: str, got: object) -> None:
    if not holds:
        raise ValueError(f"{op}: `{name}` must {expected}, got {got}")


def check_layouts(
    op: str,
    tensors: tuple[Tensor, Tensor],
    lengths: tuple[Tensor | None, Tensor | None],
    layouts: tuple[str, str],
    block_table: Tensor | None,
    sparse_mode: int,
    key_suffix: str,
) -> None:
    """Each pair is the query's and the key's. `key_suffix` ends the key's arguments' names."""
    (query, key), (layout_query, layout_key) = tensors, layouts
    require(op, layout_query in ("BSND", "TND"), "layout_query", "be BSND or TND", layout_query)
    is_paged = layout_key == "PA_BSND"
    matches = is_paged or layout_key == layout_query
    require(op, matches, f"layout_{key_suffix}", f"be {layout_query} or PA_BSND", layout_key)
    require(op, sparse_mode in (0, 3), "sparse_mode", "be 0 or 3", sparse_mode)
    expected, got = "come with PA_BSND keys, and only then", "none" if is_paged else "one"
    require(op, (block_table is not None) == is_paged, "block_table", expected, got)
    names = (("query", "query"), ("key", key_suffix))
    for (name, suffix), tensor, layout, given in zip(names, tensors, layouts, lengths, strict=True):
        fits = tensor.ndim == _RANKS[layout] and tensor.numel() > 0
        require(op, fits, name, f"be {layout} and not empty", tensor.shape)
        known = layout == "BSND" or given is not None
        require(op, known, f"actual_seq_lengths_{suffix}", f"be given for {layout}", "none")
    require(op, key.shape[-2] == 1, "key", "have one head", key.shape[-2])
    if layout_query == "BSND":
        matches = len(query) == len(key if block_table is None else block_table)
        require(op, matches, "query", "have a sequence for each of the keys'", len(query))


def by_page(tensor: Tensor, layout: str) -> Tensor:
    """Keys, or something for each key, as `[pages, page_size, ...]`."""
    return (tensor[None] if layout == "TND" else tensor).squeeze(2)
