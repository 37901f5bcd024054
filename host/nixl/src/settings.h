// The parameters of `createBackend`.
#pragma once

#include <cstdint>
#include <string>

#include "nixl_types.h"

namespace kvdock {

struct Settings {
  // Throws a Failure for a parameter that is unknown, missing or malformed.
  explicit Settings(const nixl_b_params_t &given);

  // Every parameter with its default.
  static nixl_b_params_t defaults();

  std::string name, server, token_file;
  uint32_t timeout_ms = 0;
  bool accepts_existing = false;
};

}  // namespace kvdock
