// What NIXL finds when it loads libplugin_KVDOCK.so.

#include <link.h>

#include <cstring>

#include "backend/backend_plugin.h"
#include "engine.h"
#include "failure.h"
#include "settings.h"

namespace kvdock {
namespace {

// NIXL's classes change between releases while its plugin API's version does not, and no function
// tells the release. Its library does hold that as a string, for its log.
int holds_our_release(dl_phdr_info *library, size_t, void *) {
  if (!std::strstr(library->dlpi_name, "/libnixl_common")) return 0;
  for (int index = 0; index < library->dlpi_phnum; index++) {
    const auto &segment = library->dlpi_phdr[index];
    if (segment.p_type != PT_LOAD || (segment.p_flags & (PF_R | PF_W)) != PF_R) continue;
    const auto *start = reinterpret_cast<const void *>(library->dlpi_addr + segment.p_vaddr);
    if (memmem(start, segment.p_filesz, NIXL_RELEASE, sizeof NIXL_RELEASE)) return 1;
  }
  return 0;
}

nixlBackendEngine *create(const nixlBackendInitParams *parameters) {
  nixlBackendEngine *engine = nullptr;
  guard([&] {
    engine = new Engine(parameters);
    return NIXL_SUCCESS;
  });
  return engine;
}

// Not from nixlBackendPluginCreator, whose logging would need Abseil's libraries.
nixlBackendPlugin plugin = {
    .api_version = NIXL_PLUGIN_API_VERSION,
    .create_engine = create,
    .destroy_engine = [](nixlBackendEngine *engine) { delete engine; },
    .get_plugin_name = [] { return "KVDOCK"; },
    .get_plugin_version = [] { return KVDOCK_VERSION; },
    .get_backend_options = Settings::defaults,
    .get_backend_mems = Engine::memories,
};

}  // namespace
}  // namespace kvdock

nixlBackendPlugin *nixl_plugin_init() {
  if (dl_iterate_phdr(kvdock::holds_our_release, nullptr)) return &kvdock::plugin;
  kvdock::say("the plugin was built for NIXL " NIXL_RELEASE
              ", and this is another release; build it again with this release's headers");
  return nullptr;
}

void nixl_plugin_fini() {}
