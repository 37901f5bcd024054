#include "settings.h"

#include <charconv>

#include "failure.h"

namespace kvdock {
namespace {

[[noreturn]] void refuse(const std::string &parameter, const std::string &problem) {
  throw Failure(NIXL_ERR_INVALID_PARAM, "the parameter `" + parameter + "` " + problem);
}

}  // namespace

nixl_b_params_t Settings::defaults() {
  return {{"namespace", ""},
          {"server", ""},
          {"token_file", ""},
          {"timeout_ms", "5000"},
          {"if_exists", "fail"}};
}

Settings::Settings(const nixl_b_params_t &given) {
  nixl_b_params_t values = defaults();
  for (const auto &[parameter, value] : given) {
    if (!values.contains(parameter)) {
      refuse(parameter, "is unknown; use namespace, server, token_file, timeout_ms or if_exists");
    }
    // C would cut it short there, and two namespaces would become one.
    if (value.find('\0') != std::string::npos) refuse(parameter, "must not hold a zero byte");
    values[parameter] = value;
  }

  name = values["namespace"];
  if (name.empty()) {
    refuse("namespace", "is missing; give a name that changes with the weights and the KV layout");
  }
  server = values["server"];
  token_file = values["token_file"];

  const std::string &timeout = values["timeout_ms"];
  const char *const end = timeout.data() + timeout.size();
  if (std::from_chars(timeout.data(), end, timeout_ms).ptr != end || timeout_ms == 0) {
    refuse("timeout_ms", "must be a whole number from 1 to 4294967295");
  }

  accepts_existing = values["if_exists"] == "keep";
  if (!accepts_existing && values["if_exists"] != "fail")
    refuse("if_exists", "must be fail or keep");
}

}  // namespace kvdock
