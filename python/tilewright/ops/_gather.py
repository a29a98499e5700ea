from torch import Tensor

from tilewright.ops._define import Written, op


@op
def gather_columns(out: Written, x: Tensor, columns: Tensor) -> None:
    """out[..., i] = x[..., columns[i]], for elements of 1, 2 or 4 bytes."""
