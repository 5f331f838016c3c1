# The Python package: its sources, libhearth_ops, and a record of the PyTorch that it was built for.
# pip installs it through scikit-build-core. A build with tests also lays it out in <build>/python.

find_package(Python3 REQUIRED COMPONENTS Interpreter)

# Sets `variable` to what `code` prints in the Python that the package is built for.
function(_hearth_ask_torch variable code)
  execute_process(COMMAND "${Python3_EXECUTABLE}" -c "import torch; ${code}" RESULT_VARIABLE failed
                  OUTPUT_VARIABLE answer ERROR_VARIABLE error OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(failed)
    message(FATAL_ERROR "Hearth builds against the PyTorch that is installed, and ${Python3_EXECUTABLE} cannot "
                        "import one. Install PyTorch first, and pass --no-build-isolation to pip.\n${error}")
  endif()
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

# Points the build at that Python's LibTorch, and at the cards of this machine.
macro(hearth_build_for_python)
  _hearth_ask_torch(_hearth_torch_prefix "print(torch.utils.cmake_prefix_path)")
  set(Torch_DIR "${_hearth_torch_prefix}/Torch" CACHE PATH "The folder of TorchConfig.cmake" FORCE)
  if(NOT HEARTH_GPU_ARCHITECTURES)
    _hearth_ask_torch(HEARTH_ONLY_CARDS "exec(open(r'${PROJECT_SOURCE_DIR}/python/cards.py').read())")
  endif()
endmacro()

function(hearth_add_python_package)
  _hearth_ask_torch(HEARTH_TORCH_BUILD "print(torch.__version__)")
  set(package "${PROJECT_BINARY_DIR}/python/hearth")
  set(HEARTH_OPS_FILE "${CMAKE_SHARED_LIBRARY_PREFIX}hearth_ops${CMAKE_SHARED_LIBRARY_SUFFIX}")
  file(REMOVE_RECURSE "${package}")
  configure_file(python/_build.py.in "${package}/_build.py" @ONLY)

  if(SKBUILD)
    # A wheel holds no links. The library uses the LibTorch that Python has loaded, and no other.
    set_property(TARGET hearth_ops PROPERTY VERSION)
    set_property(TARGET hearth_ops PROPERTY SOVERSION)
    set_target_properties(hearth_ops PROPERTIES INSTALL_RPATH "" INSTALL_RPATH_USE_LINK_PATH OFF)
    install(TARGETS hearth_ops LIBRARY DESTINATION hearth COMPONENT python)
    install(FILES "${package}/_build.py" DESTINATION hearth COMPONENT python)
    return()
  endif()
  file(GLOB sources CONFIGURE_DEPENDS python/hearth/*.py python/hearth/py.typed python/hearth/_patch)
  foreach(source IN LISTS sources ITEMS "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/${HEARTH_OPS_FILE}")
    cmake_path(GET source FILENAME name)
    file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
  endforeach()
endfunction()
