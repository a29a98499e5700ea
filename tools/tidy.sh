#!/bin/bash
# Runs clang-tidy on every C++ source, and on every CUDA source.
set -euo pipefail
cd "$(dirname "$0")/.."

cmake -S . -B build/tidy -G Ninja --log-level=ERROR -DTILEWRIGHT_CUDA=OFF -DTILEWRIGHT_PYTHON=ON \
  -DTILEWRIGHT_TESTING=ON -DPython_EXECUTABLE="$(command -v python)" >/dev/null

# The static analyser takes most of the time. An op's kernels are one source for all levels, so it
# walks them at avx512_bf16 alone, and the other checks see avx2 too. What avx512 adds, src/cpu has.
python - <<'END'
import json, pathlib
commands = json.loads(pathlib.Path("build/tidy/compile_commands.json").read_text())
at = lambda level, each: f"{level}.dir" in each["output"] and "/src/ops/" in each["file"]
for name, chosen in {
    "all": [each for each in commands if not at("avx2", each) and not at("avx512", each)],
    "avx2": [each for each in commands if at("avx2", each)],
}.items():
    (folder := pathlib.Path("build/tidy", name)).mkdir(exist_ok=True)
    (folder / "compile_commands.json").write_text(json.dumps(chosen))
END

tidy() { xargs -P "$(nproc)" -I{} clang-tidy --quiet {} "$@"; }

# omp.h comes from GCC, and uses a form of an attribute that Clang lacks.
as_gcc=(--extra-arg=-Wno-unknown-warning-option --extra-arg='-D__malloc__(...)=__malloc__'
  --extra-arg="-idirafter$(g++ -print-file-name=include)")
find src tests/cpp -name '*.cpp' | tidy -p build/tidy/all "${as_gcc[@]}"
grep -rl --include='*.cpp' TILEWRIGHT_LEVEL src/ops |
  tidy -p build/tidy/avx2 --checks='-clang-analyzer-*' "${as_gcc[@]}"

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
