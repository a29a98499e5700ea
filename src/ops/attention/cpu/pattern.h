// Block sparsity: which tiles a task can leave out, and which scores of the rest are hidden.
#pragma once

#include <bit>

#include "ops/attention/cpu/plan.h"

namespace tilewright::cpu {

class TaskPattern {
 public:
  TaskPattern(const PagedAttentionParams& params, const AttentionTask& task)
      : params_(params), task_(task), block_(params.pattern.block) {}

  /// Tiles shrink to about a block, so that hidden blocks are not read. Their bounds never depend
  /// on the task, and so leaving one out changes no bit.
  [[nodiscard]] int64_t tile_keys(int64_t most) const {
    constexpr int64_t kLeast = 16;
    if (block_ == 0) return most;
    return std::clamp(static_cast<int64_t>(std::bit_floor<std::uint64_t>(block_)), kLeast, most);
  }

  /// Whether any of the task's heads sees any of `keys`, from `position` or a later one.
  [[nodiscard]] bool shows_any(Range keys, int64_t position) const {
    if (block_ == 0) return true;
    for (int64_t head = task_.heads.begin; head < task_.heads.end; ++head) {
      int64_t hidden = 0;
      for_each_hidden(keys, position, head, [&](Range part) { hidden += part.size(); });
      if (hidden < keys.size()) return true;
    }
    return false;
  }

  template <class Visit>
  void for_each_hidden(Range keys, int64_t position, int64_t head, const Visit& visit) const {
    if (block_ == 0 || keys.empty()) return;
    const int64_t own = std::max<int64_t>(position, 0) / block_;
    const int64_t phase = params_.phase_of(head, task_.kv_head);
    for (int64_t block = keys.begin / block_; block * block_ < keys.end; ++block) {
      if (!params_.shows(block, own, phase))
        visit(keys.within({block * block_, (block + 1) * block_}));
    }
  }

 private:
  const PagedAttentionParams& params_;
  const AttentionTask& task_;
  int64_t block_;
};

}  // namespace tilewright::cpu
