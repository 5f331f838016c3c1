# Defines hearth::openmp. at::parallel_for is OpenMP in a header, so it must run on the runtime that
# LibTorch uses. A second one would have threads of its own, and on macOS it ends the process.

add_library(hearth::openmp INTERFACE IMPORTED)
set(_hearth_wheel_libgomp "${HEARTH_TORCH_ROOT}/lib/libgomp.so.1")

if(APPLE AND EXISTS "${HEARTH_TORCH_ROOT}/lib/libomp.dylib" AND EXISTS "${HEARTH_TORCH_ROOT}/include/omp.h")
  # The wheel's copy calls itself by a path outside the wheel, such as Homebrew's, and a library
  # that linked it would load that file. So its symbols are looked up when LibTorch has loaded it.
  target_compile_options(hearth::openmp INTERFACE "SHELL:-Xclang -fopenmp")
  target_link_options(hearth::openmp INTERFACE LINKER:-undefined,dynamic_lookup)
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND EXISTS "${_hearth_wheel_libgomp}" AND NOT IS_SYMLINK "${_hearth_wheel_libgomp}")
  target_compile_options(hearth::openmp INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
  target_link_libraries(hearth::openmp INTERFACE "${_hearth_wheel_libgomp}")
else()
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(hearth::openmp INTERFACE OpenMP::OpenMP_CXX)
  else()
    message(WARNING "OpenMP was not found, so Hearth's CPU kernels may run on one thread.")
  endif()
endif()
