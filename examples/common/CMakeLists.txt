# Defines hearth_program: Hearth, the headers of this folder, and the libraries that they use.

find_package(CLI11 QUIET)
find_package(fmt 9 QUIET)
find_package(nlohmann_json 3.11 QUIET)
foreach(package CLI11 fmt nlohmann_json)
  if(NOT ${package}_FOUND)
    message(FATAL_ERROR
      "${package} was not found. The programs need CLI11, fmt 9 and nlohmann_json 3.11, or later versions. "
      "On Debian or Ubuntu, install libcli11-dev, libfmt-dev and nlohmann-json3-dev. "
      "Or add their prefixes to CMAKE_PREFIX_PATH.")
  endif()
endforeach()

add_library(hearth_program INTERFACE)
target_include_directories(hearth_program INTERFACE ..)
# The time goes into the libraries, so optimising the programs further would only slow the build.
target_compile_options(hearth_program INTERFACE $<$<CONFIG:Release>:-O1>)
# PyTorch's wheel puts its own fmt headers first on the include path, and they may not match the
# system's fmt library. Header-only mode needs no library.
target_link_libraries(hearth_program INTERFACE
  hearth::hearth hearth::data CLI11::CLI11 fmt::fmt-header-only nlohmann_json::nlohmann_json)
