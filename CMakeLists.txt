cmake_minimum_required(VERSION 3.26)
project(tilewright VERSION 0.1.0 LANGUAGES CXX)

set(TILEWRIGHT_CUDA AUTO CACHE STRING "Build the Hopper kernels: ON, OFF, or AUTO if a GPU is here")
option(TILEWRIGHT_PYTHON "Build the Python binding" OFF)
option(TILEWRIGHT_TESTING "Build the C++ tests and the AMX emulator" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "Tilewright builds on x86-64 Linux only")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG") # Kernels unroll by hand; -O3 only adds compile time.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
set(generated ${PROJECT_BINARY_DIR}/generated)
if(${PROJECT_SOURCE_DIR}/cmake/ggml_tables.py IS_NEWER_THAN ${generated}/ggml_tables.h)
  file(MAKE_DIRECTORY ${generated})
  execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/ggml_tables.py
    ${generated}/ggml_tables.h COMMAND_ERROR_IS_FATAL ANY)
endif()

add_library(tilewright_internal INTERFACE)
target_include_directories(tilewright_internal INTERFACE include src ${generated})
# Without contraction, results do not depend on what the compiler chooses to fuse.
target_compile_options(tilewright_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CXX>:-Wno-missing-field-initializers>"
  # g++ 12 reports the unused operands inside its own AVX-512 intrinsics.
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
if(TILEWRIGHT_TESTING)
  target_compile_definitions(tilewright_internal INTERFACE TILEWRIGHT_AMX_EMULATOR)
endif()

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)

if(TILEWRIGHT_PYTHON)
  execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
    OUTPUT_VARIABLE tvm_ffi_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_package(tvm_ffi CONFIG REQUIRED)
  add_library(tilewright_ffi MODULE src/bindings/arguments.cpp src/bindings/table.cpp)
  target_link_libraries(tilewright_ffi PRIVATE tilewright tilewright_internal tvm_ffi::shared)
  install(TARGETS tilewright tilewright_ffi ${TILEWRIGHT_CUDA_TARGET}
    LIBRARY DESTINATION tilewright/lib)
endif()

if(TILEWRIGHT_TESTING)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
