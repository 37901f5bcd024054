# kvdock's backend plugin for NIXL, over the C interface. See docs/nixl.md.
cmake_minimum_required(VERSION 3.18)
project(kvdock_nixl LANGUAGES CXX)

set(NIXL_ROOT /opt/nvidia/nvda_nixl CACHE PATH "Where NIXL is installed, or its source")
set(NIXL_VERSION "" CACHE STRING "The release of NIXL that is there")
set(KVDOCK_LIBRARY "${PROJECT_SOURCE_DIR}/../../target/release/libkvdock_c.a"
    CACHE FILEPATH "kvdock's static C library")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The headers do not name their release.
if(NOT NIXL_VERSION MATCHES "^[0-9]+\\.[0-9]+\\.[0-9]+$")
  message(FATAL_ERROR "Give the release of the NIXL in ${NIXL_ROOT}, as in -DNIXL_VERSION=1.4.1.")
endif()
if(NOT EXISTS "${KVDOCK_LIBRARY}")
  message(FATAL_ERROR "${KVDOCK_LIBRARY} is missing. "
                      "Run `cargo build --release -p kvdock-ffi`, or set KVDOCK_LIBRARY.")
endif()
if(EXISTS "${NIXL_ROOT}/include/backend/backend_plugin.h")
  set(nixl_headers include include/utils)
elseif(EXISTS "${NIXL_ROOT}/src/api/cpp/backend/backend_plugin.h")
  set(nixl_headers src/api/cpp src/utils src/core/telemetry)
else()
  message(FATAL_ERROR "${NIXL_ROOT} has no headers of NIXL. Set NIXL_ROOT to its prefix or source.")
endif()
list(TRANSFORM nixl_headers PREPEND "${NIXL_ROOT}/")
find_path(ABSEIL_HEADERS absl/log/log.h HINTS "${NIXL_ROOT}/include")
if(NOT ABSEIL_HEADERS)
  message(FATAL_ERROR "NIXL's headers need those of Abseil 20230125 or later. "
                      "Install them, or add their prefix to CMAKE_PREFIX_PATH.")
endif()

file(STRINGS ../../Cargo.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REPLACE "version = " "" version "${version}")
find_package(Threads REQUIRED)

# NIXL looks for libplugin_NAME.so.
add_library(plugin_KVDOCK MODULE src/engine.cpp src/plugin.cpp src/request.cpp src/settings.cpp)
set_target_properties(plugin_KVDOCK PROPERTIES CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON
                      CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_definitions(plugin_KVDOCK PRIVATE KVDOCK_VERSION=${version}
                           NIXL_RELEASE="${NIXL_VERSION}")
target_compile_options(plugin_KVDOCK PRIVATE -Wall -Wextra -Wconversion -Wshadow -Werror)
target_include_directories(plugin_KVDOCK PRIVATE ../ffi/include)
target_include_directories(plugin_KVDOCK SYSTEM PRIVATE ${nixl_headers} "${ABSEIL_HEADERS}")
target_link_libraries(plugin_KVDOCK PRIVATE "${KVDOCK_LIBRARY}" Threads::Threads ${CMAKE_DL_LIBS})
# It uses no symbol of NIXL or Abseil, because NIXL's wheel has those under names of its own.
target_link_options(plugin_KVDOCK PRIVATE LINKER:--no-undefined,--exclude-libs,ALL,--gc-sections)
