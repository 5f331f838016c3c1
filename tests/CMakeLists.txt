find_package(OpenMP COMPONENTS CXX)
add_library(hearth_bridge MODULE parity/bridge.cpp)
target_link_libraries(hearth_bridge PRIVATE hearth::ops $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

# One executable and one precompiled header, since LibTorch's headers are most of the build time.
find_package(GTest REQUIRED)
add_executable(hearth_tests
  support/paths.cpp
  data/graph_files_test.cpp
  device/probe_test.cpp
  device/settings_test.cpp
  nn/gat_conv_test.cpp
  ops/gat_test.cpp
  runtime/hardware_manager_test.cpp
  train/train_step_test.cpp)
target_include_directories(hearth_tests PRIVATE .)
target_compile_options(hearth_tests PRIVATE -O0)
target_precompile_headers(hearth_tests PRIVATE <gmock/gmock.h> <gtest/gtest.h> <torch/autograd.h>
                          <torch/nn/cloneable.h> <torch/optim/optimizer.h> <torch/types.h>)
target_link_libraries(hearth_tests PRIVATE hearth::hearth hearth::data GTest::gmock GTest::gtest_main)

# Each test gets a process of its own, since the manager's settings are process-wide.
include(GoogleTest)
gtest_discover_tests(hearth_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")

find_package(Python3 REQUIRED COMPONENTS Interpreter)
foreach(folder consumer kernels parity programs)
  add_test(NAME python.${folder} COMMAND Python3::Interpreter -m pytest tests/${folder}
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(python.${folder} PROPERTIES
    ENVIRONMENT "HEARTH_BUILD_DIR=${PROJECT_BINARY_DIR}" COST 100)
endforeach()

# Every public header compiles alone. This is slow, so ./dev release-check builds it.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/include" ../include/*.hpp)
add_library(hearth_header_check OBJECT EXCLUDE_FROM_ALL)
target_link_libraries(hearth_header_check PRIVATE hearth::hearth)
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT headers/${header}.cpp CONTENT "#include <${header}>\n")
  target_sources(hearth_header_check PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/headers/${header}.cpp")
endforeach()
