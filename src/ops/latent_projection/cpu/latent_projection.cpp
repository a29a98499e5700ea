#include <cmath>

#include "cpu/convert.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "ops/grouped_linear/cpu/grouped_gemm.h"
#include "ops/latent_projection/coding.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kValuesPerWorker = 16384;

void multiply(const QuantizedLinearParams& product, Workspace& workspace) {
  GemmSite site(product.x.count(), workspace);
  run_gemm(operands_of(product, site), product.epilogue, workspace);
}

void multiply(const HeadLinearParams& params, Workspace& workspace) {
  const int64_t rows = params.tokens * params.heads;
  RowGroupList groups(params.heads, rows, params.product.first.weight.channels, workspace);
  int* const by_head = workspace.take<int>(rows);
  for (int64_t head = 0, place = 0; head < params.heads; ++head) {
    groups.add(head, {place, place + params.tokens});
    for (int64_t row = head; row < rows; row += params.heads)
      by_head[place++] = static_cast<int>(row);
  }
  GroupedGemm(params.product, groups.all(), workspace)
      .run(groups.all(), {.count = rows, .x = {by_head}, .out = {by_head}});
}

// Calls `write(address, column, count)` for each dense part of a row of the target.
template <class Write>
void write_row(const RowTarget& target, std::byte* row, int64_t width, const Write& write) {
  const int64_t size = size_of(target.dtype());
  const int64_t step = target.strip_stride == 0 ? width : kStripBytes / size;
  for (int64_t column = 0; column < width; column += step) {
    write(row + target.offset_of(column * size), column, std::min(step, width - column));
  }
}

void write_floats(const RowTarget& target, std::byte* row, const float* values, int64_t width) {
  write_row(target, row, width, [&](std::byte* address, int64_t column, int64_t count) {
    narrow(address, target.dtype(), values + column, count);
  });
}

template <class T>
void normalize(const RowStep& step, float* values) {
  F32 squares{};
  vectorize<kLanes>(step.width, [&](int64_t i, auto lanes) {
    squares = fma(load(values + i, lanes), load(values + i, lanes), squares);
  });
  const float rstd = 1 / std::sqrt(sum_of(squares) / static_cast<float>(step.width) + step.eps);
  vectorize<kLanes>(step.width, [&](int64_t i, auto lanes) {
    const F32 weight = load(static_cast<const T*>(step.weight) + i, lanes);
    const F32 bias =
        step.bias == nullptr ? F32{} : load(static_cast<const T*>(step.bias) + i, lanes);
    store(values + i, fma(load(values + i, lanes) * rstd, weight, bias), lanes);
  });
}

[[gnu::flatten]] void write_codes(const RowStep& step, int64_t index, std::byte* row,
                                  const float* values) {
  F32 amax{};
  vectorize<kLanes>(step.coding.scales ? 0 : step.width,
                    [&](int64_t i, auto lanes) { amax = max(abs(load(values + i, lanes)), amax); });
  const RowCoder coder(step.coding, index, max_of(amax));
  coder.publish(index);
  write_row(step.target, row, step.width, [&](std::byte* address, int64_t column, int64_t count) {
    vectorize<kLanes>(count, [&](int64_t i, auto lanes) {
      const F32 codes = coder.code_of(load(values + column + i, lanes),
                                      [](F32 each) { return from_float16(to_float16(each)); });
      store_bytes(address + i, I32(codes) & 0xFF, lanes);
    });
  });
}

void finish_row(const RowStep& step, int64_t index, std::byte* row, float* values) {
  const DType dtype = step.x.dtype();
  widen(values, step.x.row(index), dtype, step.width);
  if (step.weight != nullptr) visit_float(dtype, [&]<class T>() { normalize<T>(step, values); });
  if (step.copy) narrow(step.copy.row(index), dtype, values, step.width);
  if (step.target.dtype() == DType::kInt8) return write_codes(step, index, row, values);
  write_floats(step.target, row, values, step.width);
}

void finish_row(const RotationStep& step, int64_t index, std::byte* row, float* values) {
  visit_float(step.x.dtype(), [&]<class T>() {
    const int64_t half = step.width / 2;
    const T* const x = step.x.row<T>(index);
    const T* const cos = step.cos.row<T>(index / step.heads);
    const T* const sin = step.sin.row<T>(index / step.heads);
    vectorize<kLanes>(half, [&](int64_t i, auto lanes) {
      const auto at = [&](const T* source) { return load(source + i, lanes); };
      store(values + i, fma(at(x), at(cos), -at(x + half) * at(sin)), lanes);
      store(values + half + i, fma(at(x + half), at(cos + half), at(x) * at(sin + half)), lanes);
    });
  });
  write_floats(step.target, row, values, step.width);
}

template <class Step>
void finish_rows(const Step& step, Workspace& workspace) {
  if (!step.x) return;
  const int workers = workers_for(step.x.count() * step.width, kValuesPerWorker);
  const PerWorker<float> values = workspace.take_each<float>(workers, step.width);
  parallel_ranges(step.x.count(), workers, [&](Range rows, int worker) {
    for (int64_t index = rows.begin; index < rows.end; ++index) {
      if (step.target.slots && step.target.slots[index] < 0) continue;
      finish_row(step, index, step.target.row(index), values[worker]);
    }
  });
}

}  // namespace

template <>
void run(const HeadLinearParams& params) {
  Workspace workspace;
  multiply(params, workspace);
}

template <>
void run(const ProjectLatentParams& params) {
  Workspace workspace;
  Slab slab(workspace.take<std::byte>(params.scratch_bytes()));
  const ProjectLatentParams steps = params.connected(slab);
  finish_rows(steps.quantize_x, workspace);
  multiply(steps.down, workspace);
  finish_rows(steps.query_norm, workspace);
  finish_rows(steps.latent_norm, workspace);
  finish_rows(steps.key_rope, workspace);
  multiply(steps.up, workspace);
  finish_rows(steps.query_rope, workspace);
  multiply(steps.absorb, workspace);
  finish_rows(steps.quantize_query, workspace);
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
