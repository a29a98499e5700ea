// Rows that share a matrix. They are numbered by their *places*, in which a group's are
// consecutive.
#pragma once

#include <span>

#include "core/workspace.h"
#include "ops/routing/params.h"

namespace tilewright::cpu {

/// Some or all of the rows that take one matrix.
struct RowGroup {
  int64_t matrix;
  Range places;
  int64_t all_rows;  ///< Before they were cut into groups.
};

class RowGroupList {
 public:
  /// No group is larger: a worker copies all of its rows.
  static constexpr int64_t kMaxRows = 256;

  /// With room for `rows` rows in `runs` calls of `add`. The matrices have `channels` or more.
  RowGroupList(int64_t runs, int64_t rows, int64_t channels, Workspace& workspace);

  /// As one group, or as several of nearly equal size.
  void add(int64_t matrix, Range places);

  [[nodiscard]] std::span<const RowGroup> all() const { return {groups_, count_}; }

 private:
  int64_t limit_;
  RowGroup* groups_;
  std::size_t count_ = 0;
};

/// Gives routes their places, by expert.
class RouteSorter {
 public:
  RouteSorter(int64_t routes, int64_t experts, Workspace& workspace);

  /// Puts `given` after the routes so far, and adds their groups. `routes_each` share a token.
  void add(const RouteIds& given, int64_t routes_each, RowGroupList& groups);

  /// The places so far.
  [[nodiscard]] int64_t count() const { return count_; }
  /// For each place, counting from the first that was `given` with it.
  [[nodiscard]] const int* routes() const { return routes_; }
  [[nodiscard]] const int* tokens() const { return tokens_; }

 private:
  int* routes_;
  int* tokens_;
  int* ends_;
  int* scratch_;
  int64_t count_ = 0;
};

}  // namespace tilewright::cpu
