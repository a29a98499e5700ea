from typing import Literal

Activation = Literal["identity", "silu", "gelu", "gelu_tanh", "gelu_quick", "swiglu_oai"]

Gate = Literal["none", "halves", "interleaved"]
"""Where a row keeps the operands of f(gate) · up: gates then ups, or gate, up, gate, up."""

Layout = Literal["rows", "packed"]
"""Element order: as the shape and strides say, or as `pack_weight` or `write_kv_cache` left it."""

Formula = Literal["reciprocal", "divide", "ratio"]
"""A code is round(x · (1/scale) + zero), round(x / scale) + zero or round(x · (largest / amax))."""

Scoring = Literal["softmax", "sigmoid"]
"""How a token's logits become the scores of the experts."""

InputCode = Literal["none", "int8", "e4m3"]
"""What the input of each of an expert's projections is quantised to."""

WeightFormat = Literal[
    "rows", "packed", "columns", "gptq", "awq", "wna16", "marlin", "marlin_sparse", "qqq", "aqlm"
]
"""Where the codes of a quantised weight lie."""

WeightCode = Literal[
    "float",
    "int8",
    "int4",
    "e4m3",
    "e2m1",
    "uint2",
    "uint3",
    "uint4",
    "uint8",
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq1_s",
    "iq1_m",
    "iq2_xxs",
    "iq2_xs",
    "iq2_s",
    "iq3_xxs",
    "iq3_s",
    "iq4_nl",
    "iq4_xs",
]
"""What they mean. From `q4_0` on they are ggml's blocks."""
