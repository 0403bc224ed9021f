# Dependencies come from the system where it has them, and from a pinned release otherwise.
include(FetchContent)
find_package(Threads REQUIRED)
# The exception: cryptography should get the system's updates.
find_package(OpenSSL 1.1 REQUIRED COMPONENTS Crypto)

# Defines the target isograd_<name> for a header-only library. `folder` is where its repository
# keeps `header`.
function(isograd_header_library name header repository tag folder)
  string(TOUPPER "ISOGRAD_${name}_INCLUDE_DIR" variable)
  find_path(${variable} ${header})
  set(directory "${${variable}}")
  if(NOT directory)
    # A SOURCE_SUBDIR that does not exist keeps the library's own build out of ours.
    FetchContent_Declare(${name}
      URL https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz SOURCE_SUBDIR none)
    FetchContent_MakeAvailable(${name})
    set(directory "${${name}_SOURCE_DIR}/${folder}")
  endif()
  add_library(isograd_${name} INTERFACE IMPORTED)
  target_include_directories(isograd_${name} INTERFACE "${directory}")
endfunction()

isograd_header_library(asio asio.hpp chriskohlhoff/asio asio-1-30-2 asio/include)
isograd_header_library(json nlohmann/json.hpp nlohmann/json v3.11.3 include)
isograd_header_library(cli11 CLI/CLI.hpp CLIUtils/CLI11 v2.4.2 include)
isograd_header_library(xxhash xxhash.h Cyan4973/xxHash v0.8.2 .)

# Lets a file include ProcessGroupGloo.hpp.
add_library(isograd_gloo_headers INTERFACE IMPORTED)
if(NOT EXISTS "${isograd_torch_root}/include/gloo/context.h")
  target_include_directories(isograd_gloo_headers INTERFACE
    ${PROJECT_SOURCE_DIR}/src/compat/declarations)
endif()

if(ISOGRAD_BUILD_TESTS)
  find_package(GTest QUIET)
  if(NOT TARGET GTest::gmock)
    set(INSTALL_GTEST OFF)
    FetchContent_Declare(googletest
      URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
    FetchContent_MakeAvailable(googletest)
  endif()
endif()
