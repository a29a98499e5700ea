#include "ops/grouped_linear/cpu/grouped_gemm.h"

#include <bitset>

#include "cpu/threads.h"
#include "ops/linear/cpu/dense_operands.h"
#include "ops/quantized_linear/cpu/operands.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kPiecesPerWorker = 32;  // The last piece to finish holds up all workers.
constexpr int64_t kProductsPerWorker = 1 << 18;

/// The product of one group, in one worker's memory.
struct GroupProduct {
  GroupProduct(const QuantizedLinearParams& params, const RowGroup& group, std::byte* memory)
      : slab(memory),
        site(group.places.size(), group.all_rows, slab),
        operands(operands_of(params, site)),
        sums(slab.take<float>(sums_count(operands.blocking()))) {}

  Slab slab;
  GemmSite site;
  const GemmOperands& operands;
  float* sums;
};

int64_t slab_bytes(const QuantizedLinearParams& params, std::span<const RowGroup> groups) {
  std::bitset<RowGroupList::kMaxRows + 1> measured;
  int64_t bytes = 0;
  for (const RowGroup& group : groups) {
    if (const int64_t rows = group.places.size(); rows == group.all_rows) {
      if (measured[rows]) continue;
      measured[rows] = true;
    }
    bytes = std::max(bytes, GroupProduct(params, group, nullptr).slab.used());
  }
  return bytes;
}

QuantizedLinearParams params_of(const StackedProduct& product, int64_t matrix) {
  QuantizedLinearParams params = product.first;
  params.weight = product.weight(matrix);
  params.epilogue.bias = product.bias(matrix);
  params.weight_sums = product.weight_sums(matrix);
  return params;
}

}  // namespace

const GemmOperands& operands_of(const QuantizedLinearParams& params, GemmSite& site) {
  const WeightView& weight = params.weight;
  if (weight.code != WeightCode::kFloat) return quantized_operands(params, site);
  const WeightMatrix matrix(weight.codes.data, weight.float_dtype, weight.channels, weight.depth,
                            weight.codes.stride, weight.format);
  return dense_operands(params.x, matrix, params.epilogue.width, params.product_scale, site);
}

struct GroupedGemm::Seat {
  Seat(const StackedProduct& stack, const RowGroup& group, const GemmRows& all, std::byte* memory)
      : params(params_of(stack, group.matrix)),
        rows(all.part(group.places)),
        product(params, group, memory) {}

  QuantizedLinearParams params;
  GemmRows rows;
  GroupProduct product;
};

GroupedGemm::GroupedGemm(const StackedProduct& product, std::span<const RowGroup> groups,
                         Workspace& workspace)
    : product_(product),
      workers_(workers_at(total_cost(groups))),
      piece_ends_(workspace.take<int64_t>(std::ssize(groups))),
      seated_(workspace.take_each<const RowGroup*>(workers_, 1)),
      seats_(workspace.take_each<Seat>(workers_, 1)),
      slabs_(workspace.take_each<std::byte>(workers_, slab_bytes(product.first, groups))) {}

/// In rows. Reading a weight takes about as long as multiplying it by one row for each two bits.
int64_t GroupedGemm::cost_of(const RowGroup& group) const {
  return group.places.size() + bits_of(product_.first.weight.code) / 2;
}

int64_t GroupedGemm::total_cost(std::span<const RowGroup> groups) const {
  int64_t cost = 0;
  for (const RowGroup& group : groups) cost += cost_of(group);
  return cost;
}

int GroupedGemm::workers_at(int64_t cost) const {
  const WeightView& weight = product_.first.weight;
  return workers_for(cost * weight.channels * weight.depth, kProductsPerWorker);
}

const GroupedGemm::Seat& GroupedGemm::seat_at(const RowGroup& group, const GemmRows& rows,
                                              int worker) const {
  if (std::exchange(*seated_[worker], &group) == &group) return *std::launder(seats_[worker]);
  const Seat& seat = *new (seats_[worker]) Seat(product_, group, rows, slabs_[worker]);
  for (int64_t row = 0; row < seat.rows.count; ++row) {
    seat.product.operands.copy_row(row, seat.rows.x[row], 0);
  }
  return seat;
}

void GroupedGemm::run(std::span<const RowGroup> groups, const GemmRows& rows) const {
  const int64_t cost = total_cost(groups);
  const int workers = std::min(workers_, workers_at(cost));
  const int64_t wanted = workers == 1 ? 1 : workers * kPiecesPerWorker;
  const int64_t most = ceil_div(product_.first.weight.channels, Blocking::kTileChannels);
  const std::span ends(piece_ends_, groups.size());
  int64_t pieces = 0;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    ends[i] = pieces += std::min(ceil_div(cost_of(groups[i]) * wanted, cost), most);
  }
  for (int worker = 0; worker < workers; ++worker) *seated_[worker] = nullptr;
  parallel_for(pieces, workers, Schedule::kAffine, [&](int64_t piece, int worker) {
    const auto index = std::ranges::upper_bound(ends, piece) - ends.begin();
    const int64_t first = index == 0 ? 0 : ends[index - 1];
    const Seat& seat = seat_at(groups[index], rows, worker);
    const GemmOperands& operands = seat.product.operands;
    const Range tasks = share_of(operands.blocking().tasks(), ends[index] - first, piece - first);
    const int64_t next = groups[std::min(index + 1, std::ssize(groups) - 1)].matrix;
    const int64_t next_offset = (next - groups[index].matrix) * product_.steps.codes;
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      run_task(operands, seat.params.epilogue, seat.rows, task, seat.product.sums, 0, next_offset);
    }
  });
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
