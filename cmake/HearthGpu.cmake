# Finds LibTorch, and enables the GPU language that goes with it. Sets HEARTH_GPU_BACKEND to CUDA,
# HIP or NONE, and HEARTH_GPU_RUNTIME to the runtime's target.

set(HEARTH_GPU_ARCHITECTURES "" CACHE STRING "Such as 80-real;90 or gfx942; empty for the defaults")

# LibTorch's config discards the architectures and adds flags of its own, so both are put back.
set(_hearth_cuda_architectures "${CMAKE_CUDA_ARCHITECTURES}")
set(_hearth_hip_architectures "${CMAKE_HIP_ARCHITECTURES}")
set(_hearth_cuda_flags "${CMAKE_CUDA_FLAGS}")
# Any list stops that config from compiling a probe for the cards, which CMake 3.25.1 cannot do.
if(NOT DEFINED TORCH_CUDA_ARCH_LIST AND NOT DEFINED ENV{TORCH_CUDA_ARCH_LIST})
  set(TORCH_CUDA_ARCH_LIST 8.0)
endif()
include(HearthTorch)
hearth_find_torch("${HEARTH_GPU}")

set(HEARTH_GPU_BACKEND ${HEARTH_GPU})
if(HEARTH_GPU STREQUAL "AUTO")
  set(HEARTH_GPU_BACKEND ${HEARTH_TORCH_GPU})
elseif(NOT HEARTH_GPU MATCHES "^(CUDA|HIP|NONE)$")
  message(FATAL_ERROR "HEARTH_GPU is ${HEARTH_GPU}; expected AUTO, CUDA, HIP or NONE.")
elseif(NOT HEARTH_TORCH_GPU MATCHES "^(${HEARTH_GPU}|NONE)$")
  message(FATAL_ERROR "HEARTH_GPU is ${HEARTH_GPU}, but this LibTorch is built for ${HEARTH_TORCH_GPU}.")
endif()

include(HearthArchitectures)
if(HEARTH_GPU_BACKEND STREQUAL "CUDA")
  find_program(CMAKE_CUDA_COMPILER nvcc REQUIRED)
  hearth_check_cuda_version("${CMAKE_CUDA_COMPILER}" "${HEARTH_TORCH_ROOT}")
  hearth_choose_architectures(CUDA "${_hearth_cuda_architectures}")
  set(CMAKE_CUDA_ARCHITECTURES "${HEARTH_GPU_ARCHITECTURES}")
  set(CMAKE_CUDA_FLAGS "${_hearth_cuda_flags}")
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # It does not know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  find_package(CUDAToolkit REQUIRED)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared) # the one that LibTorch uses
  set(HEARTH_GPU_RUNTIME CUDA::cudart)
elseif(HEARTH_GPU_BACKEND STREQUAL "HIP")
  hearth_choose_architectures(HIP "${_hearth_hip_architectures}")
  # The host takes the tile shapes from the card's name, so the code must be built for that name.
  if(HEARTH_GPU_ARCHITECTURES MATCHES "generic")
    message(FATAL_ERROR "HEARTH_GPU_ARCHITECTURES is ${HEARTH_GPU_ARCHITECTURES}; name each card, such as gfx1201, and no generic target.")
  endif()
  set(CMAKE_HIP_ARCHITECTURES "${HEARTH_GPU_ARCHITECTURES}")
  if(HEARTH_ROCM_ROOT)
    find_program(CMAKE_HIP_COMPILER clang++ PATHS "${HEARTH_ROCM_ROOT}" PATH_SUFFIXES llvm/bin lib/llvm/bin NO_DEFAULT_PATH)
  endif()
  enable_language(HIP)
  find_path(HEARTH_HIP_INCLUDE_DIR hip/hip_runtime_api.h
            HINTS "${HEARTH_ROCM_ROOT}/include" "${CMAKE_HIP_COMPILER_ROCM_ROOT}/include" REQUIRED)
  # A process must not load two runtimes. So with a ROCm LibTorch, Hearth gets the one that
  # LibTorch loads, through hearth::torch.
  add_library(hearth::hip_runtime INTERFACE IMPORTED)
  if(HEARTH_TORCH_GPU STREQUAL "NONE")
    find_library(HEARTH_HIP_LIBRARY amdhip64 HINTS "${CMAKE_HIP_COMPILER_ROCM_ROOT}/lib" REQUIRED)
    target_link_libraries(hearth::hip_runtime INTERFACE "${HEARTH_HIP_LIBRARY}")
  endif()
  set(CMAKE_HIP_RUNTIME_LIBRARY None)
  set(HEARTH_GPU_RUNTIME hearth::hip_runtime)
endif()

if(HEARTH_GPU_BACKEND STREQUAL "NONE")
  message(STATUS "Hearth: LibTorch ${HEARTH_TORCH_VERSION}, no GPU kernels")
else()
  message(STATUS "Hearth: LibTorch ${HEARTH_TORCH_VERSION}, ${HEARTH_GPU_BACKEND} kernels for ${HEARTH_GPU_ARCHITECTURES}")
endif()
