find_package(GTest)
if(NOT GTest_FOUND)
  message(WARNING "The C++ tests are left out: GoogleTest is not installed")
  return()
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Without tilewright_internal, so that a public header which needs a private one fails to compile.
add_executable(tilewright_tests public_api_test.cpp)
target_compile_options(tilewright_tests PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(tilewright_tests PRIVATE tilewright GTest::gtest_main OpenMP::OpenMP_CXX)

add_test(NAME public_api COMMAND tilewright_tests)
