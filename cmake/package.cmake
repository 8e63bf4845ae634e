# What `cmake --install` gives to C++ programs: the library, its public headers, and a package for find_package.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(${CMAKE_CURRENT_LIST_DIR}/torch_version.cmake)

stillrun_torch_version(${STILLRUN_TORCH_DIR} torch_version)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/stillrun)
set(config ${PROJECT_BINARY_DIR}/package/stillrunConfig.cmake)
set(config_version ${PROJECT_BINARY_DIR}/package/stillrunConfigVersion.cmake)

# An exported target would fix the path of LibTorch, so the package defines its targets itself.
configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/stillrunConfig.cmake.in ${config}
  INSTALL_DESTINATION ${package_dir} PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR
  NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(${config_version} COMPATIBILITY SameMinorVersion)

install(TARGETS stillrun LIBRARY COMPONENT cpp)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/runtime/include/stillrun TYPE INCLUDE COMPONENT cpp)
install(FILES ${config} ${config_version} ${CMAKE_CURRENT_LIST_DIR}/torch_version.cmake
  DESTINATION ${package_dir} COMPONENT cpp)
