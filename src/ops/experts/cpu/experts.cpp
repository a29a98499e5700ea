// Tokens are taken in rounds, whose routes are sorted by expert and then taken in waves. A wave
// runs both projections, and adds its results to the round's f32 sums. So an expert meets all of a
// round's rows at once, and yet there is no row of scratch memory for each route.
//
// A token's results are added in the order of their experts, wherever waves are cut.
#include "cpu/convert.h"
#include "cpu/dispatch.h"
#include "ops/experts/cpu/projection_input.h"

namespace tilewright::cpu::TILEWRIGHT_LEVEL {
namespace {

constexpr int64_t kRoundFloats = 16 << 20;
constexpr int64_t kRoundTokens = 4096;
constexpr int64_t kWaveFloats = 8 << 20;

struct Round {
  Range tokens;
  std::span<const RowGroup> groups;
};

/// The routes of all rounds.
class Routing {
 public:
  Routing(const MixExpertsParams& params, Workspace& workspace)
      : count_(ceil_div(
            params.x.count(),
            std::clamp<int64_t>(kRoundFloats / params.up.first.weight.depth, 1, kRoundTokens))),
        rounds_(workspace.take<Round>(count_)),
        list_(count_ * params.experts, params.ids.count(),
              std::min(params.up.first.weight.channels, params.down.first.weight.channels),
              workspace),
        sorter_(params.ids.count(), params.experts, workspace),
        weights_(workspace.take<float>(params.ids.count())) {
    // No id is as large as this bound, which keeps the sum from overflowing.
    const int64_t first = std::clamp<int64_t>(params.first_expert, 0,
                                              std::numeric_limits<int64_t>::max() - params.experts);
    for (int64_t index = 0; index < count_; ++index) {
      const Range tokens = share_of(params.x.count(), count_, index);
      const Range routes = {tokens.begin * params.routes, tokens.end * params.routes};
      const std::size_t groups = list_.all().size();
      const int64_t place = sorter_.count();
      sorter_.add({params.ids, routes, {first, first + params.experts}}, params.routes, list_);
      rounds_[index] = {tokens, list_.all().subspan(groups)};
      const int64_t added = sorter_.count() - place;
      params.route_weights ? gather_floats(weights_ + place, params.route_weights,
                                           {sorter_.routes() + place, routes.begin}, added)
                           : fill(weights_ + place, added, 1.0F);
    }
  }

  [[nodiscard]] std::span<const Round> rounds() const {
    return {rounds_, static_cast<std::size_t>(count_)};
  }
  [[nodiscard]] std::span<const RowGroup> groups() const { return list_.all(); }
  [[nodiscard]] int64_t places() const { return sorter_.count(); }
  /// For each place. Tokens count from the first of their round.
  [[nodiscard]] const int* tokens() const { return sorter_.tokens(); }
  [[nodiscard]] const float* weights() const { return weights_; }

 private:
  int64_t count_;
  Round* rounds_;
  RowGroupList list_;
  RouteSorter sorter_;
  float* weights_;
};

class ExpertLayer {
 public:
  ExpertLayer(const MixExpertsParams& params, Workspace& workspace)
      : params_(params),
        routing_(params, workspace),
        width_(params.up.first.weight.depth),
        wave_rows_(std::min(std::max(kWaveFloats / width_, 2 * RowGroupList::kMaxRows),
                            routing_.places())),
        up_(with_out(params.up, params.x.dtype(), workspace)),
        down_(with_out(params.down, DType::kFloat32, workspace)),
        sums_(take_rows(workspace, DType::kFloat32, round_tokens(), width_)),
        x_(params, params.x, round_tokens(), up_.first, workspace),
        inner_(params, up_.first.epilogue.out, wave_rows_, down_.first, workspace),
        ups_(up_, routing_.groups(), workspace),
        downs_(down_, routing_.groups(), workspace) {}

  void run() const {
    for (const auto& [tokens, groups] : routing_.rounds()) {
      const GemmRows inputs = {
          .x = {routing_.tokens(), x_.load(tokens)},
          .input_weights = params_.weighs_inputs ? routing_.weights() : nullptr};
      if (groups.empty()) add_results(tokens, {}, true, true);
      for (std::size_t first = 0, end = 0; first < groups.size(); first = end) {
        Range places = {groups[first].places.begin, 0};
        while (end < groups.size() && groups[end].places.end - places.begin <= wave_rows_) {
          places.end = groups[end++].places.end;
        }
        project(groups.subspan(first, end - first), places, inputs);
        add_results(tokens, places, first == 0, end == groups.size());
      }
    }
  }

 private:
  /// The last round is the largest.
  [[nodiscard]] int64_t round_tokens() const { return routing_.rounds().back().tokens.size(); }

  StackedProduct with_out(StackedProduct product, DType dtype, Workspace& workspace) const {
    Epilogue& epilogue = product.first.epilogue;
    epilogue.out = take_rows(workspace, dtype, wave_rows_, epilogue.width);
    return product;
  }

  void project(std::span<const RowGroup> wave, Range places, GemmRows inputs) const {
    const RowMap in_wave = {.offset = -places.begin};
    inputs.out = in_wave;
    ups_.run(wave, inputs);
    downs_.run(wave, {.x = in_wave.from(inner_.load({0, places.size()})), .out = in_wave});
  }

  void add_results(Range tokens, Range places, bool is_first, bool is_last) const {
    const Rows& results = down_.first.epilogue.out;
    const int workers = workers_for((tokens.size() + places.size()) * width_, kValuesPerWorker);
    parallel_ranges(tokens.size(), workers, [&](Range own, int /*worker*/) {
      for (int64_t token = own.begin; token < own.end && is_first; ++token) {
        fill(sums_.row<float>(token), width_, 0.0F);
      }
      for (int64_t place = places.begin; place < places.end; ++place) {
        const int64_t token = routing_.tokens()[place];
        if (!own.contains(token)) continue;
        add_widened(sums_.row<float>(token), results.row(place - places.begin), DType::kFloat32,
                    width_, params_.weighs_inputs ? 1.0F : routing_.weights()[place]);
      }
      for (int64_t token = own.begin; token < own.end && is_last; ++token) {
        write_out(tokens.begin + token, sums_.row<float>(token));
      }
    });
  }

  void write_out(int64_t token, float* sums) const {
    const Rows& residual = params_.residual;
    if (residual) add_widened(sums, residual.row(token), residual.dtype(), width_);
    narrow(params_.out.row(token), params_.out.dtype(), sums, width_);
  }

  const MixExpertsParams& params_;
  Routing routing_;
  int64_t width_;
  int64_t wave_rows_;
  StackedProduct up_;
  StackedProduct down_;
  Rows sums_;
  ProjectionInput x_;
  ProjectionInput inner_;
  GroupedGemm ups_;
  GroupedGemm downs_;
};

}  // namespace

template <>
void run(const MixExpertsParams& params) {
  Workspace workspace;
  ExpertLayer(params, workspace).run();
}

}  // namespace tilewright::cpu::TILEWRIGHT_LEVEL
