from torch import Tensor


def require_count(op: str, name: str, tensor: Tensor | None, count: int) -> None:
    """`ops.quantize` would take another count for another granularity, where these ops have one."""
    if tensor is not None and tensor.numel() != count:
        elements = "one element" if count == 1 else f"{count} elements"
        raise ValueError(f"{op}: `{name}` must have {elements}, got shape {list(tensor.shape)}")
