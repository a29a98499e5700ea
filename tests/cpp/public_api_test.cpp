// The library as a C++ engine sees it: public headers only, and no Python.
#include <gtest/gtest.h>
#include <omp.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "tilewright/tilewright.h"

namespace tilewright {
namespace {

using Floats = std::vector<float>;
using Shape = std::initializer_list<std::int64_t>;

Tensor view(Floats& values, Shape shape) {
  return Tensor::contiguous(values.data(), DType::kFloat32, shape);
}

Tensor view(std::vector<std::int64_t>& values, Shape shape) {
  return Tensor::contiguous(values.data(), DType::kInt64, shape);
}

Floats random_floats(std::int64_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::uniform_real_distribution<float> uniform(-1, 1);
  Floats values(count);
  for (float& value : values) value = uniform(generator);
  return values;
}

template <class Exception, class Call>
std::string message_of(const Call& call) {
  try {
    call();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

// A projection, and causal attention of its result to itself: enough work for several threads.
Floats project_and_attend() {
  constexpr std::int64_t kTokens = 256;
  constexpr std::int64_t kHeads = 4;
  constexpr std::int64_t kHeadSize = 64;
  constexpr std::int64_t kWidth = kHeads * kHeadSize;
  Floats x = random_floats(kTokens * kWidth, 1);
  Floats weight = random_floats(kWidth * kWidth, 2);
  Floats projected(x.size());
  linear(view(projected, {kTokens, kWidth}), view(x, {kTokens, kWidth}),
         view(weight, {kWidth, kWidth}));
  rms_norm(view(projected, {kTokens, kWidth}), view(projected, {kTokens, kWidth}));

  Floats out(x.size());
  std::vector<std::int64_t> pages = {0};
  std::vector<std::int64_t> starts = {0, kTokens};
  std::vector<std::int64_t> counts = {kTokens};
  const Tensor cache = view(projected, {1, kHeads, kTokens, kHeadSize});
  paged_attention(view(out, {kTokens, kHeads, kHeadSize}),
                  view(projected, {kTokens, kHeads, kHeadSize}), cache, cache, view(pages, {1, 1}),
                  view(starts, {2}), view(counts, {1}));
  return out;
}

class AtEachLevel : public testing::TestWithParam<Isa> {
 protected:
  void SetUp() override {
    const std::string obstacle = isa_obstacle(GetParam());
    if (!obstacle.empty()) GTEST_SKIP() << obstacle;
    set_isa(GetParam());
  }

  void TearDown() override {
    set_isa(isa_);
    omp_set_num_threads(threads_);
  }

 private:
  Isa isa_ = active_isa();
  int threads_ = omp_get_max_threads();
};

INSTANTIATE_TEST_SUITE_P(Cpu, AtEachLevel,
                         testing::Values(Isa::kAvx2, Isa::kAvx512, Isa::kAvx512Bf16, Isa::kAmx),
                         [](const auto& level) { return std::string(name_of(level.param)); });

TEST_P(AtEachLevel, RmsNormHonoursRowStrides) {
  Floats x = {1, 7, NAN, -2, 2, NAN};
  Floats weight = {5, 10};
  Floats out(4, NAN);
  Tensor rows = view(x, {2, 2});
  rows.strides[0] = 3;

  rms_norm(view(out, {2, 2}), rows, {.weight = view(weight, {2}), .eps = 0});

  const Floats expected = {1, 14, -5, 10};
  for (std::size_t i = 0; i < out.size(); ++i) EXPECT_FLOAT_EQ(out[i], expected[i]);
}

TEST_P(AtEachLevel, PackedLinearWithBiasAndGate) {
  constexpr std::int64_t kRows = 3;
  constexpr std::int64_t kWidth = 19;
  constexpr std::int64_t kDepth = 45;
  Floats x = random_floats(kRows * kDepth, 1);
  Floats weight = random_floats(2 * kWidth * kDepth, 2);
  Floats bias = random_floats(2 * kWidth, 3);
  Floats packed(weight.size(), NAN);
  Floats out(kRows * kWidth, NAN);

  pack_weight(view(packed, {2 * kWidth, kDepth}), view(weight, {2 * kWidth, kDepth}));
  linear(view(out, {kRows, kWidth}), view(x, {kRows, kDepth}), view(packed, {2 * kWidth, kDepth}),
         {.bias = view(bias, {2 * kWidth}),
          .layout = Layout::kPacked,
          .activation = {.activation = Activation::kSilu, .gate = Gate::kHalves}});

  const auto sum = [&](std::int64_t row, std::int64_t channel) {
    double total = bias[channel];
    for (std::int64_t k = 0; k < kDepth; ++k) {
      total += double{x[row * kDepth + k]} * weight[channel * kDepth + k];
    }
    return total;
  };
  for (std::int64_t row = 0; row < kRows; ++row) {
    for (std::int64_t channel = 0; channel < kWidth; ++channel) {
      const double gate = sum(row, channel);
      const double expected = gate / (1 + std::exp(-gate)) * sum(row, kWidth + channel);
      EXPECT_NEAR(out[row * kWidth + channel], expected, 2e-5);
    }
  }
}

TEST_P(AtEachLevel, CallsFromInsideAParallelRegionGiveTheSameBits) {
  omp_set_num_threads(4);
  ASSERT_EQ(thread_count(), 4);
  const Floats expected = project_and_attend();

  std::array<Floats, 3> results;
#pragma omp parallel for num_threads(3)
  for (Floats& result : results) result = project_and_attend();

  for (const Floats& result : results) EXPECT_TRUE(result == expected);
}

// An op that waited at a barrier for the rest of the caller's team would never return.
TEST_P(AtEachLevel, OneThreadOfATeamMayCallAlone) {
  const Floats expected = project_and_attend();
  Floats result;
#pragma omp parallel num_threads(3)
  if (omp_get_thread_num() == omp_get_num_threads() - 1) result = project_and_attend();
  EXPECT_TRUE(result == expected);
}

TEST(Errors, NameTheOpAndTheArgumentAndWriteNothing) {
  Floats x(8, 1);
  Floats out(8, 7);
  std::vector<std::int64_t> integers(8);
  const Tensor input = view(x, {2, 4});
  const Tensor output = view(out, {2, 4});

  EXPECT_EQ(message_of<ValueError>([&] { rms_norm(view(out, {4, 2}), input); }),
            "rms_norm: `out` must have shape [2, 4], got [4, 2]");
  EXPECT_EQ(message_of<TypeError>([&] { rms_norm(output, input, {.bias = view(integers, {4})}); }),
            "rms_norm: `bias` must be float32, got int64");
  EXPECT_EQ(message_of<Error>([&] { rms_norm(output, Tensor{}); }),
            "rms_norm: `x` must be a tensor, got none");
  EXPECT_EQ(out, Floats(8, 7));
}

TEST(Errors, ViewsThatPyTorchCannotMakeAreRefused) {
  Floats x(8, 1);
  Floats out(8, 7);
  const auto refusal = [&](const Tensor& input) {
    return message_of<ValueError>([&] { rms_norm(view(out, {2, 4}), input); });
  };
  Tensor reversed = Tensor::contiguous(&x[4], DType::kFloat32, {2, 4});
  reversed.strides[0] = -4;

  EXPECT_EQ(refusal(reversed), "rms_norm: `x` must have no negative stride, got strides [-4, 1]");
  EXPECT_EQ(refusal(Tensor::contiguous(nullptr, DType::kFloat32, {2, 4})),
            "rms_norm: `x` must have memory, got a null pointer");
  EXPECT_THROW(view(x, {1, 1, 1, 1, 1, 1, 1, 1, 8}), ValueError);
  EXPECT_EQ(out, Floats(8, 7));
}

}  // namespace
}  // namespace tilewright
