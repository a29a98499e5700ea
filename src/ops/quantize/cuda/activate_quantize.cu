#include "ops/activation/cuda/activate_chunk.cuh"
#include "ops/quantize/cuda/quantize_group.cuh"

namespace tilewright::cuda {
namespace {

/// `kUsual` promises a gate in halves, and rows of whole, aligned pieces.
template <class T, bool kUsual>
struct Activated {
  static constexpr bool kWhole = kUsual;
  Rows x;
  int64_t width;
  ActivationOptions activation;

  TILEWRIGHT_DEVICE Piece operator()(int64_t row, int64_t column) const {
    const T* const operands = x.row<T>(row);
    ActivationOptions options = activation;
    if constexpr (kUsual) options.gate = Gate::kHalves;
    return decode(encode<T>(
        activate_chunk<kPiece, T>(column, width, options, [&](int64_t index, int64_t count) {
          return load_chunk<kPiece>(operands + index, whole_if<kWhole>(count));
        })));
  }
};

void launch(const ActivateQuantizeParams& params, cudaStream_t stream) {
  const Quantizer& quantizer = params.quantizer;
  const int64_t width = quantizer.out.width;
  visit_float(params.x.dtype(), [&]<class T>() {
    if (params.activation.gate == Gate::kHalves && has_whole_pieces(quantizer.out, params.x)) {
      launch_groups(quantizer, stream, Activated<T, true>{params.x, width, params.activation});
    } else {
      launch_groups(quantizer, stream, Activated<T, false>{params.x, width, params.activation});
    }
  });
}

}  // namespace

TILEWRIGHT_CUDA_ENTRY(activate_quantize, ActivateQuantizeParams, launch)

}  // namespace tilewright::cuda
