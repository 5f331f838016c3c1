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

# Sets HEARTH_ROCM_ROOT to the ROCm SDK, if there is one with HIP's CMake files. One that pip has
# installed is known to its command rocm-sdk.
function(_hearth_locate_rocm)
  execute_process(COMMAND rocm-sdk path --root OUTPUT_VARIABLE from_pip OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  execute_process(COMMAND hipconfig --rocmpath OUTPUT_VARIABLE from_path OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(HEARTH_ROCM_ROOT lib/cmake/hip/hip-config.cmake PATHS $ENV{ROCM_PATH} ${from_pip} ${from_path} /opt/rocm
            DOC "The ROCm SDK" NO_DEFAULT_PATH)
endfunction()

# Sets `variable` to the packages that LibTorch's config always requires of the SDK, and will not find.
function(_hearth_find_missing_rocm_packages variable)
  file(STRINGS "${HEARTH_TORCH_ROOT}/share/cmake/Caffe2/public/LoadHIP.cmake" required
       REGEX "^(  )?find_package_and_print_version\\(.* REQUIRED")
  list(TRANSFORM required REPLACE ".*\\(([^ ]+) .*" "\\1")
  set(missing "")
  foreach(name IN LISTS required)
    find_file(config_of_${name} ${name}-config.cmake HINTS ${${name}_DIR} "${HEARTH_ROCM_ROOT}" ENV MIOPEN_PATH
              PATH_SUFFIXES lib/cmake/${name} lib64/cmake/${name} NO_CACHE)
    if(NOT config_of_${name})
      list(APPEND missing ${name})
    endif()
  endforeach()
  list(JOIN missing ", " missing)
  set(${variable} "${missing}" PARENT_SCOPE)
endfunction()

# Sets `variable` to the names of this machine's AMD cards, such as gfx942.
function(hearth_find_amd_cards variable)
  find_program(enumerator rocm_agent_enumerator HINTS "${HEARTH_ROCM_ROOT}/bin" NO_CACHE)
  execute_process(COMMAND "${enumerator}" OUTPUT_VARIABLE output ERROR_QUIET)
  string(REGEX MATCHALL "gfx[1-9][-0-9a-z]+" cards "${output}")
  list(FILTER cards EXCLUDE REGEX generic)
  list(REMOVE_DUPLICATES cards)
  set(${variable} "${cards}" PARENT_SCOPE)
endfunction()

# The config of a ROCm LibTorch takes the SDK and a list of cards from the environment, and fails on
# a machine that has no card. Hearth's kernels do not follow that list.
function(_hearth_prepare_for_rocm_config)
  set(ENV{ROCM_PATH} "${HEARTH_ROCM_ROOT}")
  if("$ENV{PYTORCH_ROCM_ARCH}" STREQUAL "")
    set(cards "${CMAKE_HIP_ARCHITECTURES}")
    if(NOT cards)
      hearth_find_amd_cards(cards)
    endif()
    if(NOT cards)
      set(cards gfx90a)
    endif()
    set(ENV{PYTORCH_ROCM_ARCH} "${cards}")
  endif()
endfunction()

# The wheel's HIP runtime is the file libamdhip64.so, but calls itself libamdhip64.so.N. What links it
# asks the loader for that name, and would get the SDK's file. So it first links an empty library
# with the file's name. That loads the wheel's runtime, which then answers to both names.
function(_hearth_link_runtime_of_wheel target)
  set(by_file_name "${CMAKE_BINARY_DIR}/CMakeFiles/hearth_hip_runtime_name.so")
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -shared -nostdlib -xc++ /dev/null -Wl,-soname,libamdhip64.so
                          -o "${by_file_name}" COMMAND_ERROR_IS_FATAL ANY)
  set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_OPTIONS
               "LINKER:--push-state,--no-as-needed,${by_file_name},--pop-state")
  set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES "${HEARTH_TORCH_ROOT}/lib/libamdhip64.so")
endfunction()

# Mends the targets that the config of a ROCm LibTorch has made.
function(_hearth_mend_rocm_targets)
  foreach(target c10_hip torch_hip)
    # Up to 2.10 they ask for C++17, with a flag that would follow ours and win.
    get_property(options TARGET ${target} PROPERTY INTERFACE_COMPILE_OPTIONS)
    list(FILTER options EXCLUDE REGEX "^-std=")
    set_property(TARGET ${target} PROPERTY INTERFACE_COMPILE_OPTIONS "${options}")

    # Some wheels hold ROCm's libraries under other file names. A program that linked the SDK's too
    # would load two HIP runtimes, each blind to the other's streams and memory.
    if(EXISTS "${HEARTH_TORCH_ROOT}/lib/libamdhip64.so")
      get_property(libraries TARGET ${target} PROPERTY INTERFACE_LINK_LIBRARIES)
      list(FILTER libraries INCLUDE REGEX "^(c10|torch)")
      set_property(TARGET ${target} PROPERTY INTERFACE_LINK_LIBRARIES "${libraries}")
      set_property(TARGET ${target} APPEND PROPERTY INTERFACE_INCLUDE_DIRECTORIES "${HEARTH_ROCM_ROOT}/include")
      _hearth_link_runtime_of_wheel(${target})
    endif()
  endforeach()
endfunction()

# A macro, since LibTorch's config enables languages, which a function cannot.
macro(_hearth_import_torch)
  set(_hearth_log_level "${CMAKE_MESSAGE_LOG_LEVEL}")
  set(CMAKE_MESSAGE_LOG_LEVEL ERROR)
  if(HEARTH_TORCH_GPU STREQUAL "HIP")
    _hearth_prepare_for_rocm_config()
  endif()
  # Or its config could take the libraries of another LibTorch on the search path.
  find_path(Caffe2_DIR Caffe2Config.cmake PATHS "${HEARTH_TORCH_ROOT}/share/cmake/Caffe2" NO_DEFAULT_PATH)
  find_package(Torch REQUIRED GLOBAL) # A project that fetches Hearth links these targets too.
  set(CMAKE_MESSAGE_LOG_LEVEL "${_hearth_log_level}")
  set_target_properties(hearth::torch PROPERTIES INTERFACE_LINK_LIBRARIES torch)
  if(HEARTH_TORCH_GPU STREQUAL "HIP")
    _hearth_mend_rocm_targets()
  endif()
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
  elseif(_hearth_built_for STREQUAL "HIP")
    _hearth_locate_rocm()
    _hearth_find_missing_rocm_packages(_hearth_missing)
    if(NOT HEARTH_ROCM_ROOT AND "${gpu}" STREQUAL "AUTO")
      message(WARNING "LibTorch is a ROCm build but the ROCm SDK was not found, so Hearth is built for the "
                      "CPU alone. Set ROCM_PATH, or HEARTH_GPU=NONE to silence this.")
      set(HEARTH_TORCH_GPU NONE)
    elseif(_hearth_missing AND "${gpu}" STREQUAL "AUTO")
      message(WARNING "The ROCm SDK in ${HEARTH_ROCM_ROOT} lacks ${_hearth_missing}, so Hearth is built for the CPU "
                      "alone. Install their development packages, or set HEARTH_GPU=NONE to silence this.")
      set(HEARTH_TORCH_GPU NONE)
    elseif(NOT HEARTH_ROCM_ROOT)
      message(FATAL_ERROR "Hearth for AMD's cards needs the ROCm SDK, which was not found. Set ROCM_PATH.")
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
