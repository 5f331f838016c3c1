# Finds LibTorch, for Hearth's own build and for projects that use an installed Hearth.

# Sets HEARTH_TORCH_ROOT to the LibTorch that CMake is pointed at, or else to Python's.
function(_hearth_locate_torch)
  find_path(Torch_DIR TorchConfig.cmake
            PATHS ${Torch_ROOT} ENV Torch_ROOT ENV Torch_DIR
            PATH_SUFFIXES share/cmake/Torch Torch DOC "The folder of TorchConfig.cmake" NO_DEFAULT_PATH)
  cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST from_environment)
  find_path(Torch_DIR TorchConfig.cmake
            PATHS ${CMAKE_PREFIX_PATH} ${from_environment} ${CMAKE_SYSTEM_PREFIX_PATH}
            PATH_SUFFIXES share/cmake/Torch Torch NO_DEFAULT_PATH)
  if(NOT Torch_DIR)
    execute_process(
      COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    find_path(Torch_DIR TorchConfig.cmake PATHS "${package}/share/cmake/Torch" NO_DEFAULT_PATH)
  endif()
  if(NOT Torch_DIR)
    message(FATAL_ERROR "LibTorch was not found. Add its folder to CMAKE_PREFIX_PATH, or "
                        "activate a Python environment that has PyTorch.")
  endif()
  file(REAL_PATH "${Torch_DIR}" config)
  cmake_path(SET root NORMALIZE "${config}/../../..")
  string(REGEX REPLACE "/$" "" root "${root}")
  set(HEARTH_TORCH_ROOT "${root}" PARENT_SCOPE)
endfunction()

# The CMake config of a GPU LibTorch insists on the vendor's toolkit. This links its CPU half, which
# needs none.
function(_hearth_import_cpu_half root)
  set(prefix "${root}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}")
  set_target_properties(hearth::torch PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${root}/include;${root}/include/torch/csrc/api/include"
    INTERFACE_COMPILE_DEFINITIONS "USE_DISTRIBUTED;USE_C10D_GLOO"
    INTERFACE_LINK_LIBRARIES
      "${prefix}torch_cpu${CMAKE_SHARED_LIBRARY_SUFFIX};${prefix}c10${CMAKE_SHARED_LIBRARY_SUFFIX}")
endfunction()

# A macro, since LibTorch's config enables languages, which a function cannot.
macro(_hearth_import_torch)
  set(_hearth_log_level "${CMAKE_MESSAGE_LOG_LEVEL}")
  set(CMAKE_MESSAGE_LOG_LEVEL ERROR)
  find_package(Torch REQUIRED GLOBAL) # A project that fetches Hearth links these targets too.
  set(CMAKE_MESSAGE_LOG_LEVEL "${_hearth_log_level}")
  set_target_properties(hearth::torch PROPERTIES INTERFACE_LINK_LIBRARIES torch)
endmacro()

# Defines the target hearth::torch. `gpu` is AUTO, CUDA, HIP or NONE. Sets:
#   HEARTH_TORCH_VERSION  major.minor
#   HEARTH_TORCH_GPU      the back end of LibTorch that is linked: CUDA, HIP or NONE
macro(hearth_find_torch gpu)
  _hearth_locate_torch()
  file(STRINGS "${Torch_DIR}/TorchConfigVersion.cmake" HEARTH_TORCH_VERSION
       REGEX "set\\(PACKAGE_VERSION " LIMIT_COUNT 1)
  string(REGEX MATCH "[0-9]+\\.[0-9]+" HEARTH_TORCH_VERSION "${HEARTH_TORCH_VERSION}")
  if(HEARTH_TORCH_VERSION VERSION_LESS 2.10)
    message(FATAL_ERROR "Hearth needs LibTorch 2.10 or later; ${HEARTH_TORCH_ROOT} holds ${HEARTH_TORCH_VERSION}.")
  endif()

  set(_hearth_built_for NONE)
  if(EXISTS "${HEARTH_TORCH_ROOT}/lib/libtorch_hip.so")
    set(_hearth_built_for HIP)
  elseif(EXISTS "${HEARTH_TORCH_ROOT}/lib/libtorch_cuda.so")
    set(_hearth_built_for CUDA)
  endif()

  set(HEARTH_TORCH_GPU ${_hearth_built_for})
  if("${gpu}" STREQUAL "NONE")
    set(HEARTH_TORCH_GPU NONE)
  elseif(_hearth_built_for STREQUAL "CUDA")
    find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH "${CUDAToolkit_ROOT}"
                 PATHS /usr/local/cuda PATH_SUFFIXES bin)
    if(NOT CMAKE_CUDA_COMPILER AND "${gpu}" STREQUAL "AUTO")
      message(WARNING "LibTorch is a CUDA build but nvcc was not found, so Hearth is built for the "
                      "CPU alone. Set CMAKE_CUDA_COMPILER, or HEARTH_GPU=NONE to silence this.")
      set(HEARTH_TORCH_GPU NONE)
    endif()
  endif()

  if(NOT TARGET hearth::torch)
    add_library(hearth::torch INTERFACE IMPORTED GLOBAL)
    set_target_properties(hearth::torch PROPERTIES INTERFACE_COMPILE_FEATURES cxx_std_20)
    if(HEARTH_TORCH_GPU STREQUAL _hearth_built_for)
      _hearth_import_torch()
    else()
      _hearth_import_cpu_half("${HEARTH_TORCH_ROOT}")
    endif()
  endif()
endmacro()
