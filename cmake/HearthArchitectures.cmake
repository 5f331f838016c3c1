# Which cards the GPU kernels are compiled for, and whether the CUDA compiler suits LibTorch.

include("${CMAKE_CURRENT_LIST_DIR}/HearthTorch.cmake")

# Sets `variable` to each match of `pattern` in what the command prints. A command that is missing
# or fails gives none.
function(_hearth_find_in_output variable pattern)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output RESULT_VARIABLE failed ERROR_QUIET)
  set(matches "")
  if(NOT failed)
    string(REGEX MATCHALL "${pattern}" matches "${output}")
    list(REMOVE_DUPLICATES matches)
  endif()
  set(${variable} "${matches}" PARENT_SCOPE)
endfunction()

# Sets `variable` to those of the `wanted` and the `present` compute capabilities that nvcc knows.
# A later card that it does not know gets the PTX of sm_90, which the driver compiles for it.
function(_hearth_cuda_architectures_for variable wanted present)
  _hearth_find_in_output(known "[0-9]+" "${CMAKE_CUDA_COMPILER}" --list-gpu-code)
  set(chosen "")
  foreach(version IN LISTS wanted present)
    if(version IN_LIST known AND NOT version EQUAL 90)
      list(APPEND chosen ${version}-real)
    elseif(version GREATER_EQUAL 90)
      list(APPEND chosen 90)
    elseif(version IN_LIST present)
      message(WARNING "${CMAKE_CUDA_COMPILER} cannot compile for this machine's sm_${version} card, so Hearth's "
                      "kernels will not run on it. Another version of the CUDA toolkit can.")
    endif()
  endforeach()
  set(${variable} "${chosen}" PARENT_SCOPE)
endfunction()

# Turing, Ampere, Hopper and both kinds of Blackwell, and this machine's cards.
function(_hearth_default_cuda_architectures variable)
  _hearth_find_in_output(present "[0-9]+\\.[0-9]" nvidia-smi --query-gpu=compute_cap --format=csv,noheader)
  list(TRANSFORM present REPLACE "\\." "")
  _hearth_cuda_architectures_for(chosen "75;80;90;100;120" "${present}")
  set(${variable} "${chosen}" PARENT_SCOPE)
endfunction()

# CDNA 2 and 3, a card of each of RDNA 2, 3 and 4, and this machine's cards. An AMD card runs only
# code that was compiled for its own name.
function(_hearth_default_hip_architectures variable)
  hearth_find_amd_cards(present)
  set(${variable} gfx90a gfx942 gfx1030 gfx1100 gfx1201 ${present} PARENT_SCOPE)
endfunction()

# Fills HEARTH_GPU_ARCHITECTURES if it is empty: from the list `given`, for the cards in
# HEARTH_ONLY_CARDS, or else with the defaults. The cache keeps that for later runs, when CMake has
# filled in a list of its own.
function(hearth_choose_architectures backend given)
  if(HEARTH_GPU_ARCHITECTURES)
    return()
  elseif(NOT given AND backend STREQUAL "CUDA")
    _hearth_cuda_architectures_for(given "" "${HEARTH_ONLY_CARDS}")
    if(NOT given)
      _hearth_default_cuda_architectures(given)
    endif()
  elseif(NOT given AND HEARTH_ONLY_CARDS)
    set(given "${HEARTH_ONLY_CARDS}")
  elseif(NOT given)
    _hearth_default_hip_architectures(given)
  endif()
  list(REMOVE_DUPLICATES given)
  set_property(CACHE HEARTH_GPU_ARCHITECTURES PROPERTY VALUE "${given}")
endfunction()

# LibTorch's CUDA version is that of the runtime which it loads.
function(hearth_check_cuda_version nvcc torch_root)
  if(NOT EXISTS "${torch_root}/lib/libc10_cuda.so")
    return()
  endif()
  file(STRINGS "${torch_root}/lib/libc10_cuda.so" runtime REGEX "^libcudart.*\\.so\\.[0-9]+" LIMIT_COUNT 1)
  string(REGEX REPLACE ".*\\.so\\.([0-9]+).*" "\\1" theirs "${runtime}")
  _hearth_find_in_output(release "release [0-9]+" "${nvcc}" --version)
  string(REPLACE "release " "" ours "${release}")
  if(ours AND theirs AND NOT ours EQUAL theirs)
    message(WARNING "LibTorch is built for CUDA ${theirs}, but ${nvcc} is of CUDA ${ours}. Programs would load both "
                    "runtimes, and need a driver for the later one. Set CMAKE_CUDA_COMPILER to an nvcc of CUDA "
                    "${theirs}, or take a LibTorch for CUDA ${ours}.")
  endif()
endfunction()
