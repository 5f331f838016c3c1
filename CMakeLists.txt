cmake_minimum_required(VERSION 3.25)

set(version_header "${CMAKE_CURRENT_SOURCE_DIR}/include/hearth/version.hpp")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${version_header}")
file(STRINGS "${version_header}" version_parts REGEX "^#define HEARTH_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM version_parts REPLACE "[^0-9]" "")
list(JOIN version_parts "." version)

project(hearth VERSION ${version} LANGUAGES CXX
        DESCRIPTION "Hardware-aware training and fused kernels for LibTorch")

option(HEARTH_OPS_ONLY "Build hearth::ops alone, which needs nothing but LibTorch" OFF)
option(HEARTH_BUILD_PROGRAMS "Build the hearth command and the example trainers" ${PROJECT_IS_TOP_LEVEL})
option(HEARTH_BUILD_EXAMPLES "Count the example trainers among the programs" ON)
option(HEARTH_BUILD_TESTS "Build the tests and the benchmarks' helpers" OFF)
option(HEARTH_WERROR "Treat warnings as errors" OFF)
set(HEARTH_GPU "AUTO" CACHE STRING "The GPU back end; AUTO follows LibTorch")
set_property(CACHE HEARTH_GPU PROPERTY STRINGS AUTO CUDA HIP NONE)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(GNUInstallDirs)
include(HearthTargets)
include(HearthGpu)

add_subdirectory(kernels)
add_subdirectory(src)
if(HEARTH_BUILD_PROGRAMS AND NOT HEARTH_OPS_ONLY)
  add_subdirectory(examples/common) # The hearth command takes its flags from there too.
  add_subdirectory(src/cli)
  if(HEARTH_BUILD_EXAMPLES)
    add_subdirectory(examples)
  endif()
endif()
if(HEARTH_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
include(HearthInstall)
