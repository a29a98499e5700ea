from typing import Literal

Activation = Literal["identity", "silu", "gelu", "gelu_tanh", "gelu_quick", "swiglu_oai"]

Gate = Literal["none", "halves", "interleaved"]
"""Where a row keeps the operands of f(gate) · up: gates then ups, or gate, up, gate, up."""

Layout = Literal["rows", "packed"]
"""Element order: as the shape and strides say, or as `pack_weight` or `write_kv_cache` left it."""
