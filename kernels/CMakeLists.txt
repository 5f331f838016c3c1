# The kernels, as objects that libhearth_ops takes in. They include no tensor headers.

# Each folder is a family that families.hpp lists, or code that several families share.
file(GLOB cpu_sources CONFIGURE_DEPENDS */cpu.cpp)

# Kernels are optimised in every build type: a debug build of a trainer should still train.
function(hearth_add_cpu_kernels isa)
  set(target hearth_kernels_${isa})
  add_library(${target} OBJECT cpu_set.cpp ${cpu_sources})
  target_include_directories(${target} PRIVATE .)
  target_compile_definitions(${target} PRIVATE HEARTH_ISA=${isa})
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fno-stack-protector ${ARGN})
  # GCC would leave a lone chain of multiply-adds unfused. The smallest tile would then round unlike
  # the others, and which values fall into that tile depends on the number of threads.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=avoid-fma-max-bits=0>)
  set(HEARTH_KERNEL_OBJECTS ${HEARTH_KERNEL_OBJECTS} "$<TARGET_OBJECTS:${target}>" PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # There GCC moves loads ahead before it assigns registers, and then spills the tiles' accumulators.
  hearth_add_cpu_kernels(baseline -fno-schedule-insns)
else()
  hearth_add_cpu_kernels(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  hearth_add_cpu_kernels(avx2 -mavx2 -mfma -mf16c -mtune=generic)
  hearth_add_cpu_kernels(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c -mtune=generic)
endif()

# One source for CUDA, HIP and the tests' emulator.
file(GLOB_RECURSE HEARTH_GPU_SOURCES CONFIGURE_DEPENDS *.cu)

set(HEARTH_TILE_SHAPES table CACHE STRING "table, narrow or short; see platform/gpu/tile_shapes.cuh")
set(shape_choice_table Table)
set(shape_choice_narrow Narrow)
set(shape_choice_short Short)
if(NOT DEFINED shape_choice_${HEARTH_TILE_SHAPES})
  message(FATAL_ERROR "HEARTH_TILE_SHAPES is ${HEARTH_TILE_SHAPES}; expected table, narrow or short.")
endif()

if(NOT HEARTH_GPU_BACKEND STREQUAL "NONE")
  add_library(hearth_gpu_kernels OBJECT ${HEARTH_GPU_SOURCES})
  set_source_files_properties(${HEARTH_GPU_SOURCES} PROPERTIES LANGUAGE ${HEARTH_GPU_BACKEND})
  target_include_directories(hearth_gpu_kernels PRIVATE .)
  target_compile_definitions(hearth_gpu_kernels PRIVATE HEARTH_SHAPE_CHOICE=${shape_choice_${HEARTH_TILE_SHAPES}})
  target_compile_options(hearth_gpu_kernels PRIVATE -std=c++20 -O3)
  list(APPEND HEARTH_KERNEL_OBJECTS "$<TARGET_OBJECTS:hearth_gpu_kernels>")
endif()

set(HEARTH_GPU_SOURCES ${HEARTH_GPU_SOURCES} PARENT_SCOPE)
set(HEARTH_KERNEL_OBJECTS ${HEARTH_KERNEL_OBJECTS} PARENT_SCOPE)
