# libtilewright: the checks and the CPU back end.
#
# A source that names TILEWRIGHT_LEVEL is a kernel, and is compiled once for each vector level.
# Every other source is compiled once, for any x86-64.

set(avx2_flags -mavx2 -mfma -mf16c -mpopcnt -mtune=skylake)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
set(avx512_bf16_flags ${avx512_flags} -mavx512bf16 -mavx512vbmi)
set(amx_flags ${avx512_bf16_flags} -mamx-tile -mamx-bf16 -mamx-int8)
set(amx_emulated_flags ${avx512_bf16_flags})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/bindings/[^/]*$|/src/cpu/multiply/(amx|dot|fma|quads).cpp$")
foreach(source IN LISTS sources)
  file(STRINGS ${source} is_kernel REGEX TILEWRIGHT_LEVEL LIMIT_COUNT 1)
  if(is_kernel)
    list(APPEND kernels ${source})
  else()
    list(APPEND common_sources ${source})
  endif()
endforeach()

find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(tilewright_common OBJECT ${common_sources})
target_link_libraries(tilewright_common PRIVATE tilewright_internal OpenMP::OpenMP_CXX)

add_library(tilewright SHARED)
target_include_directories(tilewright PUBLIC include)
target_link_options(tilewright PRIVATE LINKER:--no-undefined)
target_link_libraries(tilewright PRIVATE tilewright_common OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

function(tilewright_add_level level)
  add_library(tilewright_${level} OBJECT ${ARGN})
  target_compile_definitions(tilewright_${level} PUBLIC TILEWRIGHT_LEVEL=${level})
  target_compile_options(tilewright_${level} PUBLIC ${${level}_flags})
  target_link_libraries(tilewright_${level} PRIVATE tilewright_internal)
  target_link_libraries(tilewright PRIVATE $<TARGET_OBJECTS:tilewright_${level}>)
  add_dependencies(tilewright tilewright_${level})
endfunction()

# The order matters. Of an inline function that several levels compiled, the linker keeps the first
# copy, and so the one that every caller's CPU can run.
tilewright_add_level(avx2 ${kernels} src/cpu/multiply/fma.cpp src/cpu/multiply/quads.cpp)
tilewright_add_level(avx512 ${kernels} src/cpu/multiply/fma.cpp src/cpu/multiply/quads.cpp)
tilewright_add_level(avx512_bf16 ${kernels} src/cpu/multiply/dot.cpp)
if(TILEWRIGHT_TESTING)
  tilewright_add_level(amx_emulated src/cpu/multiply/amx.cpp)
endif()
tilewright_add_level(amx src/cpu/multiply/amx.cpp)
