// How the plugin fails. NIXL passes on only a status, so the cause goes to standard error.
#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>

#include "kvdock.h"
#include "nixl_types.h"

namespace kvdock {

struct Failure : std::runtime_error {
  Failure(nixl_status_t code, const std::string &cause) : runtime_error(cause), status(code) {}
  nixl_status_t status;
};

inline void say(const char *cause) { std::fprintf(stderr, "kvdock: %s\n", cause); }

inline void require(kvdock_status status) {
  if (status == KVDOCK_OK) return;
  const bool is_callers = status == KVDOCK_INVALID_ARGUMENT;
  throw Failure(is_callers ? NIXL_ERR_INVALID_PARAM : NIXL_ERR_BACKEND, kvdock_last_error());
}

// Runs a function's body, so that no exception reaches NIXL.
template <typename Body>
nixl_status_t guard(Body body) noexcept {
  try {
    return body();
  } catch (const Failure &failure) {
    say(failure.what());
    return failure.status;
  } catch (const std::exception &error) {
    say(error.what());
    return NIXL_ERR_BACKEND;
  }
}

}  // namespace kvdock
