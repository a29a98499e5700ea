#include "cuda/scratch.cuh"
#include "ops/indexer/cuda/indexer.cuh"

namespace tilewright::cuda {
namespace {

constexpr int64_t kScoreBytes = 72 << 20;  // At 32k keys, four rows for each multiprocessor.

void launch(const SelectKeysParams& params, cudaStream_t stream) {
  const int64_t tokens = params.batch.tokens;
  const int64_t stride = round_up(params.batch.max_keys + 1, ScoreRows::kAlignment);
  const int64_t row_bytes = stride * int64_t{sizeof(unsigned)};
  int64_t rows = std::max<int64_t>(kScoreBytes / row_bytes, 1);
  if (rows > multiprocessor_count()) rows = round_down(rows, multiprocessor_count());
  const Scratch scratch(stream, std::min(rows, tokens) * row_bytes);
  for (int64_t first = 0; first < tokens; first += rows) {
    const ScoreRows scores{.tokens = {first, std::min(first + rows, tokens)},
                           .data = reinterpret_cast<unsigned*>(scratch.data()),
                           .stride = stride};
    if (params.batch.max_keys > 0) score_keys(params, scores, stream);
    rank_keys(params, scores, stream);
  }
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(select_keys, SelectKeysParams, launch)

}  // namespace tilewright::cuda
