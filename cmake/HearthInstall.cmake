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
install(FILES LICENSE TYPE DOC)
