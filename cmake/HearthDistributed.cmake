# Lets `source`, a file of `target`, include c10d's Gloo and NCCL process groups.
function(hearth_use_c10d_backends target source)
  set(stand_ins "${CMAKE_CURRENT_BINARY_DIR}/gloo_stand_ins")
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT "${stand_ins}/gloo/${header}.h" CONTENT "#include \"distributed/gloo_types.hpp\"\n")
  endforeach()
  set_property(SOURCE ${source} APPEND PROPERTY INCLUDE_DIRECTORIES "${stand_ins}")
  if(HEARTH_TORCH_GPU STREQUAL "NONE")
    return()
  endif()

  # The header should be that of the library that LibTorch loads. Its wheels keep it beside them.
  find_path(HEARTH_NCCL_INCLUDE_DIR NAMES nccl.h rccl/rccl.h
            HINTS "${HEARTH_TORCH_ROOT}/include" "${HEARTH_TORCH_ROOT}/../nvidia/nccl/include"
                  ${CUDAToolkit_INCLUDE_DIRS} "${HEARTH_HIP_INCLUDE_DIR}")
  if(NOT HEARTH_NCCL_INCLUDE_DIR)
    message(WARNING "The header of NCCL or RCCL was not found, so GPUs will exchange gradients through "
                    "Gloo, which is slower. Set HEARTH_NCCL_INCLUDE_DIR.")
    return()
  endif()
  set_property(SOURCE ${source} APPEND PROPERTY COMPILE_DEFINITIONS HEARTH_WITH_NCCL USE_C10D_NCCL)
  target_include_directories(${target} SYSTEM PRIVATE "${HEARTH_NCCL_INCLUDE_DIR}")
  if(HEARTH_TORCH_GPU STREQUAL "HIP")
    set_property(SOURCE ${source} APPEND PROPERTY COMPILE_DEFINITIONS USE_ROCM __HIP_PLATFORM_AMD__)
  endif()
endfunction()
