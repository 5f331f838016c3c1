# The settings that Hearth's own targets share. Nothing here reaches a project that includes Hearth.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
foreach(language CXX CUDA HIP)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${HEARTH_WERROR})

# Installed files find Hearth's libraries beside themselves, and LibTorch where it was at build time.
if(APPLE)
  set(_hearth_origin "@loader_path")
else()
  set(_hearth_origin "$ORIGIN")
endif()
file(RELATIVE_PATH _hearth_bin_to_lib "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set(CMAKE_INSTALL_RPATH "${_hearth_origin}" "${_hearth_origin}/${_hearth_bin_to_lib}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

# Most of a file's build time goes into LibTorch's headers and their templates, so a target's files
# are compiled as one. Their private names must differ. Files with properties of their own stay apart.
function(hearth_compile_as_one target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# Adds the shared library `target`, exported as hearth::<name>.
function(hearth_add_library target name)
  add_library(${target} SHARED ${ARGN})
  add_library(hearth::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES
    EXPORT_NAME ${name} VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  target_include_directories(${target}
    PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
    PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${target} PUBLIC hearth::torch)
  hearth_compile_as_one(${target})
  install(TARGETS ${target} EXPORT hearth)
endfunction()
