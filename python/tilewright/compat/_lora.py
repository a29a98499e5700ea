"""What the LoRA adapters of vLLM's op layers share."""

from torch import Tensor


def adapter_stack(op: str, name: str, weight: Tensor) -> Tensor:
    """`[adapters, out, in]`, also from the layout that has a dimension for one layer."""
    if weight.ndim == 4 and weight.shape[1] == 1:
        return weight[:, 0]
    if weight.ndim != 3:
        raise ValueError(
            f"{op}: `{name}` must be [adapters, out, in] or [adapters, 1, out, in], "
            f"got shape {list(weight.shape)}"
        )
    return weight
