#include "ops/attention/cuda/latent/plan.cuh"

#include "ops/attention/cuda/latent/line.cuh"

namespace tilewright::cuda {
namespace {

constexpr int64_t kLargestTeam = 4;
constexpr int kMergedRows = 2;  // In a block.
constexpr int kRowQuads = kLatentValues / kQuad;

/// Leaves a few teams out if tasks that are alike then need no splitting, or split evenly.
int64_t teams_for(int64_t tasks, int64_t most) {
  for (int64_t teams = most; 10 * teams >= 9 * most; --teams) {
    if (tasks % teams == 0 || teams % tasks == 0) return teams;
  }
  return most;
}

__global__ void __launch_bounds__(kMergedRows* kRowQuads)
    merge_latent(const __grid_constant__ LatentCall call) {
  const unsigned block = blockIdx.x % (call.teams.value() * call.team_size.value());
  const int row = blockIdx.x / (call.teams.value() * call.team_size.value()) * kMergedRows +
                  threadIdx.x / kRowQuads;
  const int quad = threadIdx.x % kRowQuads;
  await_inputs();
  const SplitTask task = call.splits[block];
  if (task.parts == 0 || task.first_row + row >= task.request.rows) return;
  const int part = 2 * block - block % call.team_size;
  const RowQuad total =
      merge_rows(call.partials + part * call.part_rows + row,
                 call.team_size.value() * call.part_rows * sizeof(LatentRow), task.parts, quad);
  const PagedAttentionParams& params = call.batch.params;
  const QueryRow query(call.batch, task.request, 0, task.first_row + row);
  const float factor = call.finish(query, total.state, quad == 0);
  visit_float(params.out.dtype, [&]<class T>() {
    RowOutput<T, false>(params, query, factor).write(quad * kQuad, total.sums);
  });
}

}  // namespace

LatentCall plan_latent(const PagedAttentionParams& params, int64_t requests, int64_t most_keys) {
  const int64_t all_rows = params.token_count * params.group_size;
  const int64_t row_tiles =
      ceil_div(ceil_div(params.token_count, requests) * params.group_size, kLatentRows);
  const int64_t tasks_each = ceil_div(row_tiles, kLargestTeam);
  const int64_t team_size = ceil_div(row_tiles, tasks_each);
  const int64_t most_rows = params.query_starts ? all_rows : all_rows / requests;

  // The line is measured in 32 bits. A real batch is far from needing a unit above one tile.
  const int64_t most_tasks = all_rows / (team_size * kLatentRows) + requests;
  if (most_tasks > 1 << 24) throw ValueError("a GPU takes at most 2^24 tiles of queries in a call");
  const int64_t most_tiles =
      ceil_div(std::min<int64_t>(most_keys, kMaxAttentionIndex), kLatentKeys);
  const int unit_bits = std::bit_width(static_cast<std::uint64_t>(most_tasks * most_tiles) >> 30);
  const int64_t pair = 2 * size_of(params.query.dtype);
  return {.batch = {params, {1, kMaxAttentionIndex + 1}},
          .team_size = Divisor(team_size),
          .teams = Divisor(teams_for(requests * tasks_each, multiprocessor_count() / team_size)),
          .unit_bits = unit_bits,
          .same_length = static_cast<unsigned>(std::max<int64_t>(most_tiles >> unit_bits, 1) +
                                               kLatentOverhead),
          .part_rows = static_cast<int>(std::min<int64_t>(most_rows, kLatentRows)),
          .has_rest = params.keys.width > kLatentValues,
          .has_plain_out = params.out.dtype == params.query.dtype && params.out.aligned_to(pair) &&
                           params.values.width % 2 == 0};
}

void merge_parts(const LatentCall& call, cudaStream_t stream) {
  const int64_t blocks = int64_t{call.teams.value()} * call.team_size.value();
  launch_kernel(merge_latent,
                {.blocks = blocks * ceil_div(call.part_rows, kMergedRows),
                 .threads = kMergedRows * kRowQuads},
                stream, call);
}

}  // namespace tilewright::cuda
