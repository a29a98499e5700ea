"""Writes the grids of ggml's IQ formats, from the `gguf` package, to the C++ header in argv[1]."""

import sys
from pathlib import Path

from gguf import quants

# Each grid's name, source, and the factor and term that make its values unsigned bytes.
GRIDS = (
    ("kIq1Grid", quants.IQ1_S, 8, 8),
    ("kIq2XxsGrid", quants.IQ2_XXS, 1, 0),
    ("kIq2XsGrid", quants.IQ2_XS, 1, 0),
    ("kIq2SGrid", quants.IQ2_S, 1, 0),
    ("kIq3XxsGrid", quants.IQ3_XXS, 1, 0),
    ("kIq3SGrid", quants.IQ3_S, 1, 0),
)

lines = ["#pragma once", "// NOLINTBEGIN", "namespace tilewright {"]
for name, source, factor, term in GRIDS:
    source.init_grid()
    quads = (source.grid * factor + term).astype("u1").view("<u4").ravel()
    lines.append(f"TILEWRIGHT_TABLE unsigned {name}[] = {{{', '.join(map(hex, quads))}}};")
Path(sys.argv[1]).write_text("\n".join([*lines, "}", "// NOLINTEND", ""]))
