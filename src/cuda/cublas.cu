#include "cuda/cublas.cuh"

#include <cublasLt.h>
#include <dlfcn.h>

#include <bit>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace tilewright::cuda {
namespace {

void* open_library() {
  // What we call is the same in both releases, so first take whichever is loaded already.
  for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
      if (void* handle = dlopen(name, mode)) return handle;
    }
  }
  throw Error("cannot load libcublasLt.so.13; it comes with PyTorch and with the CUDA toolkit");
}

void* find_symbol(const char* name) {
  static void* const library = open_library();
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw Error(std::string("cuBLASLt has no ") + name);
  return symbol;
}

/// The function `name` of the loaded library.
#define TILEWRIGHT_CUBLAS(name)                                                           \
  ([] {                                                                                   \
    static const auto function = reinterpret_cast<decltype(&(name))>(find_symbol(#name)); \
    return function;                                                                      \
  }())

void check_status(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(std::string("cuBLASLt: ") + TILEWRIGHT_CUBLAS(cublasLtGetStatusString)(status));
}

cublasLtHandle_t current_handle() {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[current_device()];
  if (handle == nullptr) {
    const AllowAllocation allow;
    check_status(TILEWRIGHT_CUBLAS(cublasLtCreate)(&handle));
  }
  return handle;
}

template <class T, class... Arguments>
auto create(cublasStatus_t (*make)(T**, Arguments...), cublasStatus_t (*destroy)(T*),
            std::type_identity_t<Arguments>... arguments) {
  T* object = nullptr;
  check_status(make(&object, arguments...));
  return std::unique_ptr<T, decltype(destroy)>(object, destroy);
}

// cuBLASLt is column-major, so it sees each matrix transposed.
auto layout_of(const Matrix& matrix) {
  cudaDataType type = CUDA_R_32F;
  if (matrix.dtype == DType::kBFloat16) type = CUDA_R_16BF;
  if (matrix.dtype == DType::kFloat16) type = CUDA_R_16F;
  return create(TILEWRIGHT_CUBLAS(cublasLtMatrixLayoutCreate),
                TILEWRIGHT_CUBLAS(cublasLtMatrixLayoutDestroy), type, matrix.columns, matrix.rows,
                matrix.stride);
}

std::uint32_t alignment_of(const Matrix& matrix) {
  constexpr std::uint64_t kEnough = 256;
  return 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(matrix.data) |
                                matrix.stride * size_of(matrix.dtype) | kEnough);
}

auto operation_of(const DenseProduct& product) {
  auto operation =
      create(TILEWRIGHT_CUBLAS(cublasLtMatmulDescCreate),
             TILEWRIGHT_CUBLAS(cublasLtMatmulDescDestroy), CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
    check_status(TILEWRIGHT_CUBLAS(cublasLtMatmulDescSetAttribute)(
        operation.get(), attribute, static_cast<const void*>(&value), sizeof(value)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (product.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias);
  }
  return operation;
}

auto preference_of(const DenseProduct& product, const Matrix& added) {
  auto preference = create(TILEWRIGHT_CUBLAS(cublasLtMatmulPreferenceCreate),
                           TILEWRIGHT_CUBLAS(cublasLtMatmulPreferenceDestroy));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
    check_status(TILEWRIGHT_CUBLAS(cublasLtMatmulPreferenceSetAttribute)(
        preference.get(), attribute, &value, sizeof(value)));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{DenseProduct::kWorkspaceBytes});
  // The other schemes round partial sums to the output's dtype.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product.weight));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.x));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(added));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product.out));
  return preference;
}

}  // namespace

bool try_multiply(const DenseProduct& product, std::byte* workspace, cudaStream_t stream) {
  const bool adds = product.residual.data != nullptr;
  const Matrix& added = adds ? product.residual : product.out;
  auto* const handle = current_handle();
  const auto operation = operation_of(product);
  const auto a = layout_of(product.weight);
  const auto b = layout_of(product.x);
  const auto c = layout_of(added);
  const auto d = layout_of(product.out);

  cublasLtMatmulHeuristicResult_t choice{};
  int choices = 0;
  const cublasStatus_t status = TILEWRIGHT_CUBLAS(cublasLtMatmulAlgoGetHeuristic)(
      handle, operation.get(), a.get(), b.get(), c.get(), d.get(),
      preference_of(product, added).get(), 1, &choice, &choices);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_status(status);
  if (choices == 0) return false;

  const float alpha = 1.0F;
  const float beta = adds ? 1.0F : 0.0F;
  check_status(TILEWRIGHT_CUBLAS(cublasLtMatmul)(
      handle, operation.get(), &alpha, product.weight.data, a.get(), product.x.data, b.get(), &beta,
      added.data, c.get(), product.out.data, d.get(), &choice.algo, workspace,
      DenseProduct::kWorkspaceBytes, stream));
  return true;
}

}  // namespace tilewright::cuda
