#include "cuda/library.h"

#include <dlfcn.h>

#include <filesystem>

#include "core/checks.h"
#include "tilewright/runtime.h"

namespace tilewright {
namespace {

struct Library {
  void* handle = nullptr;
  std::string failure;
};

Library open_library() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&open_library), &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename("libtilewright_cuda.so");
  if (!std::filesystem::exists(path)) {
    return {.failure = "this build has no CUDA kernels; reinstall with TILEWRIGHT_CUDA=ON"};
  }
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this error for each thread.
  return {.handle = handle, .failure = handle == nullptr ? dlerror() : ""};
}

const Library& library() {
  static const Library opened = open_library();
  return opened;
}

}  // namespace

std::string cuda_obstacle() {
  if (library().handle == nullptr) return library().failure;
  try {
    cuda::find_entry("check_device")(nullptr, {.kind = DeviceKind::kCuda});
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

void check_cuda_faults() {
  if (library().handle != nullptr) cuda::find_entry("check_faults")(nullptr, {});
}

cuda::Entry cuda::find_entry(const char* name) {
  if (library().handle == nullptr) throw Error(text(name, ": ", library().failure));
  void* symbol = dlsym(library().handle, text("tilewright_cuda_", name).c_str());
  if (symbol == nullptr) throw ValueError(text(name, ": this op takes CPU tensors only, got cuda"));
  return reinterpret_cast<Entry>(symbol);
}

}  // namespace tilewright
