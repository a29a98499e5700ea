# libtilewright_cuda: the Hopper kernels, which libtilewright loads on first use.

set(build_cuda ${TILEWRIGHT_CUDA})
if(TILEWRIGHT_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  if(EXISTS /dev/nvidiactl)
    check_language(CUDA)
  endif()
  set(build_cuda ${CMAKE_CUDA_COMPILER})
endif()

if(build_cuda)
  # Machine code only: PTX would let other GPUs compile kernels that were never run on them.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/*.cu)
  add_library(tilewright_cuda MODULE ${cuda_sources})
  target_link_libraries(tilewright_cuda PRIVATE tilewright_internal ${CMAKE_DL_LIBS})
  target_compile_options(tilewright_cuda PRIVATE -gencode=arch=compute_90a,code=sm_90a
    --expt-relaxed-constexpr)
  set(TILEWRIGHT_CUDA_TARGET tilewright_cuda)
endif()
