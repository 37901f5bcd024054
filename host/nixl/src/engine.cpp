#include "engine.h"

#include "failure.h"
#include "settings.h"

namespace kvdock {

Engine::Engine(const nixlBackendInitParams *parameters) : nixlBackendEngine(parameters) {
  const Settings settings(getCustomParams());
  accepts_existing_ = settings.accepts_existing;
  const auto or_null = [](const std::string &text) {
    return text.empty() ? nullptr : text.c_str();
  };
  kvdock_client *opened = nullptr;
  require(kvdock_client_open(or_null(settings.server), or_null(settings.token_file),
                             settings.timeout_ms, &opened));
  const std::unique_ptr<kvdock_client, void (*)(kvdock_client *)> client(opened,
                                                                         kvdock_client_close);
  kvdock_namespace *space = nullptr;
  require(kvdock_namespace_open(client.get(), settings.name.c_str(), &space));
  space_.reset(space);
}

nixl_status_t Engine::registerMem(const nixlBlobDesc &region, const nixl_mem_t &type,
                                  nixlBackendMD *&registration) {
  registration = nullptr;
  if (type != OBJ_SEG) return type == DRAM_SEG ? NIXL_SUCCESS : NIXL_ERR_NOT_SUPPORTED;
  return guard([&] {
    if (region.metaInfo.empty() || region.addr != 0) {
      throw Failure(NIXL_ERR_INVALID_PARAM, "register an object as (0, length, device id, key)");
    }
    // A transfer carries only the id, so it could reach the other key's bytes.
    const auto [entry, is_new] = registrations_.try_emplace(region.devId, region);
    if (!is_new) {
      throw Failure(NIXL_ERR_INVALID_PARAM, "device id " + std::to_string(region.devId) +
                                                " is in use; give each object one of its own");
    }
    registration = &entry->second;
    return NIXL_SUCCESS;
  });
}

nixl_status_t Engine::deregisterMem(nixlBackendMD *registration) {
  if (registration) registrations_.erase(uint64_t{static_cast<Registration *>(registration)->id});
  return NIXL_SUCCESS;
}

nixl_status_t Engine::queryMem(const nixl_reg_dlist_t &objects,
                               std::vector<nixl_query_resp_t> &answers) const {
  return guard([&] {
    if (objects.getType() != OBJ_SEG) throw Failure(NIXL_ERR_INVALID_PARAM, "query only OBJ");
    std::vector<kvdock_object> described;
    for (const nixlBlobDesc &object : objects) described.push_back(describe(object.metaInfo));
    std::vector<size_t> lengths(described.size());
    const auto status = kvdock_find(space_.get(), described.data(), lengths.size(), lengths.data());
    // What a silent node holds is a miss, and not the caller's error.
    status == KVDOCK_MISS ? say(kvdock_last_error()) : require(status);
    answers.assign(lengths.size(), std::nullopt);
    for (size_t object = 0; object < lengths.size(); object++) {
      if (lengths[object] == 0) continue;
      answers[object] = nixl_b_params_t{{"size", std::to_string(lengths[object])}};
    }
    return NIXL_SUCCESS;
  });
}

nixl_status_t Engine::prepXfer(const nixl_xfer_op_t &operation, const nixl_meta_dlist_t &local,
                               const nixl_meta_dlist_t &remote, const std::string &,
                               nixlBackendReqH *&request, const nixl_opt_b_args_t *) const {
  return guard([&] {
    request = new Request(operation, local, remote, registrations_);
    return NIXL_SUCCESS;
  });
}

nixl_status_t Engine::postXfer(const nixl_xfer_op_t &, const nixl_meta_dlist_t &,
                               const nixl_meta_dlist_t &, const std::string &,
                               nixlBackendReqH *&request, const nixl_opt_b_args_t *) const {
  return guard([&] {
    static_cast<Request *>(request)->post(space_.get());
    return NIXL_IN_PROG;
  });
}

nixl_status_t Engine::checkXfer(nixlBackendReqH *request) const {
  return guard([&] {
    return static_cast<Request *>(request)->is_done(accepts_existing_) ? NIXL_SUCCESS
                                                                       : NIXL_IN_PROG;
  });
}

nixl_status_t Engine::releaseReqH(nixlBackendReqH *request) const {
  delete request;
  return NIXL_SUCCESS;
}

}  // namespace kvdock
