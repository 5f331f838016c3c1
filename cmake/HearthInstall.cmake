# Installs the headers and a package config that keeps working when the prefix is moved.

include(CMakePackageConfigHelpers)
set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/hearth")

configure_file(cmake/hearthConfig.cmake.in hearthConfig.cmake @ONLY)
write_basic_package_version_file(hearthConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(DIRECTORY include/hearth TYPE INCLUDE)
install(EXPORT hearth NAMESPACE hearth:: FILE hearthTargets.cmake DESTINATION "${config_dir}")
install(FILES "${PROJECT_BINARY_DIR}/hearthConfig.cmake" "${PROJECT_BINARY_DIR}/hearthConfigVersion.cmake"
              cmake/HearthTorch.cmake
        DESTINATION "${config_dir}")
install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC PATTERN __pycache__ EXCLUDE)

if(PROJECT_IS_TOP_LEVEL)
  # A binary works with one minor version of LibTorch, so the archive's name says which.
  string(TOLOWER "torch${HEARTH_TORCH_VERSION}-gpu-${HEARTH_GPU_BACKEND}-${CMAKE_SYSTEM_NAME}" flavour)
  string(REGEX REPLACE "gpu-none" "cpu" flavour "${flavour}")
  string(REPLACE "gpu-" "" CPACK_SYSTEM_NAME "${flavour}-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_GENERATOR TGZ)
  include(CPack)
endif()
