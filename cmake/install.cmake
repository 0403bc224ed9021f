include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/isograd)
if(SKBUILD)
  # The prefix is site-packages/isograd, and torch lies beside it wherever the wheel is installed.
  set(isograd_installed_torch_hint "\${PACKAGE_PREFIX_DIR}/../torch")
  set(torch_rpath "$ORIGIN/../../torch/lib")
else()
  set(isograd_installed_torch_hint ${isograd_torch_root})
  set(torch_rpath ${isograd_torch_library_dir})
endif()
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(isograd PROPERTIES INSTALL_RPATH "${torch_rpath}")
set_target_properties(isograd_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib};${torch_rpath}")

install(TARGETS isograd EXPORT isograd-targets)
install(TARGETS isograd_cli)
if(TARGET isograd_cuda)
  set_target_properties(isograd_cuda PROPERTIES INSTALL_RPATH "$ORIGIN;${torch_rpath}")
  install(TARGETS isograd_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
install(DIRECTORY include/isograd TYPE INCLUDE)
install(EXPORT isograd-targets NAMESPACE isograd:: DESTINATION ${package_dir})

# The build tree is a package too. Only its file of targets differs from the installed one.
set(built_package_dir ${PROJECT_BINARY_DIR}/lib/cmake/isograd)
export(EXPORT isograd-targets NAMESPACE isograd:: FILE ${built_package_dir}/isograd-targets.cmake)
configure_file(cmake/isograd-torch.cmake ${built_package_dir}/isograd-torch.cmake COPYONLY)
configure_package_config_file(cmake/isograd-config.cmake.in
  ${built_package_dir}/isograd-config.cmake INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(${built_package_dir}/isograd-config-version.cmake
  COMPATIBILITY AnyNewerVersion)
install(FILES
  ${built_package_dir}/isograd-torch.cmake
  ${built_package_dir}/isograd-config.cmake
  ${built_package_dir}/isograd-config-version.cmake
  DESTINATION ${package_dir})
