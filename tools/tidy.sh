#!/bin/bash
# Runs clang-tidy on every C++ source, and on every CUDA source.
set -euo pipefail
cd "$(dirname "$0")/.."

cmake -S . -B build/tidy -G Ninja --log-level=ERROR -DTILEWRIGHT_CUDA=OFF -DTILEWRIGHT_PYTHON=ON \
  -DTILEWRIGHT_TESTING=ON -DPython_EXECUTABLE="$(command -v python)" >/dev/null

# Kernels are checked at avx2 and avx512_bf16. What avx512 adds, its multipliers cover.
python - <<'END'
import json, pathlib
path = pathlib.Path("build/tidy/compile_commands.json")
commands = json.loads(path.read_text())
repeats = lambda each: "avx512.dir" in each["output"] and "/multiply/" not in each["file"]
path.write_text(json.dumps([each for each in commands if not repeats(each)]))
END

tidy() { xargs -P "$(nproc)" -I{} clang-tidy --quiet {} "$@"; }

# omp.h comes from GCC, and uses a form of an attribute that Clang lacks.
find src tests/cpp -name '*.cpp' | tidy -p build/tidy \
  --extra-arg=-Wno-unknown-warning-option --extra-arg='-D__malloc__(...)=__malloc__' \
  --extra-arg="-idirafter$(g++ -print-file-name=include)"

if nvcc=$(command -v nvcc); then
  toolkit=$(dirname "$(dirname "$(realpath "$nvcc")")")
  touch build/tidy/texture_fetch_functions.h # Clang includes it, but CUDA 13 has dropped it.
  # Clang drops device assembly here, so the first four would miss what it writes. CUDA's indices
  # are unsigned, and the comparisons that the last one asks for are host functions.
  off=-bugprone-branch-clone,-misc-const-correctness,-readability-make-member-function-const
  off+=,-readability-non-const-parameter,-modernize-use-integer-sign-comparison
  find src -name '*.cu' | tidy --checks="$off" \
    -- -x cuda --cuda-host-only --cuda-gpu-arch=sm_90a -std=c++20 \
    --cuda-path="$toolkit" -Wno-unknown-cuda-version -Iinclude -Isrc -Ibuild/tidy \
    -Ibuild/tidy/generated \
    -isystem "$toolkit/include/cccl"
fi
