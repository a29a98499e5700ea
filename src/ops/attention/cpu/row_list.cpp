#include "ops/attention/cpu/row_list.h"

#include "ops/attention/cpu/cache_head.h"

namespace tilewright::cpu {
namespace {

void find_selected(RowList& list, const SparseAttentionParams& params, int64_t token) {
  const TokenScope scope = params.scope_of(token);
  const int64_t first_count = params.first.key_count(token, scope.limit);
  const bool values_in_keys = params.attention.values_in_keys();
  list.keys.end = list.keys.begin;
  for (int64_t key = list.asked.begin; key < list.asked.end; ++key) {
    const Selection& source = key < first_count ? params.first : params.extra;
    const int64_t slot = params.slot_of(
        scope, source.position_of(token, key < first_count ? key : key - first_count));
    if (slot == SparseAttentionParams::kSkipped) continue;
    const int64_t page = slot / source.cache.page_size;
    const int64_t offset = slot % source.cache.page_size;
    const int64_t index = list.keys.end++ % kListedKeys;
    const std::byte* const row = source.cache.row(page, 0, offset);
    list.key_rows[index] = row;
    list.value_rows[index] = values_in_keys ? row : params.attention.values.row(page, 0, offset);
    list.side_rows[index] =
        source.packed() ? reinterpret_cast<std::byte*>(source.packed_token(page, offset).scales)
                        : params.rope.row(page, 0, offset);
  }
}

}  // namespace

void RowList::find(const AttentionCall& call, const AttentionTask& task, Range wanted) {
  asked = keys = wanted.empty() ? Range{} : wanted;
  if (call.sparse != nullptr) return find_selected(*this, *call.sparse, task.request);
  const CacheHead head(call.params.keys, call.params.pages_of(task.request), task.kv_head);
  head.list_rows(key_rows.data() + indices().begin, keys);
  value_rows = key_rows;
}

}  // namespace tilewright::cpu
