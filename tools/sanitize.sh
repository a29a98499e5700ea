#!/bin/bash
# Runs small cases of every CUDA kernel under compute-sanitizer's memcheck and racecheck.
set -euo pipefail
cd "$(dirname "$0")/.."

# Each tensor gets an allocation of its own, so that a stray access is outside all of them.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
for tool in ${1:-memcheck racecheck}; do
  check=(compute-sanitizer --tool "$tool" --error-exitcode 1)
  cases=(python -m pytest -q tests/gpu/test_every_kernel.py)
  "${check[@]}" --kernel-name kns=tilewright "${cases[@]}" -k "not linear"
  # racecheck crashes in a cuBLASLt kernel that it is told to leave out.
  "${check[@]}" "${cases[@]}" -k linear
done
