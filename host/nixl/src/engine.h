// NIXL's backend interface, over one kvdock namespace.
#pragma once

#include <memory>

#include "backend/backend_engine.h"
#include "kvdock.h"
#include "request.h"

namespace kvdock {

class Engine final : public nixlBackendEngine {
 public:
  // Throws a Failure for bad parameters. It connects on first use, so the node may be down.
  explicit Engine(const nixlBackendInitParams *parameters);

  static nixl_mem_list_t memories() { return {DRAM_SEG, OBJ_SEG}; }

  // Like NIXL's other stores, it moves between an agent's memory and that same agent's objects.
  bool supportsRemote() const override { return false; }
  bool supportsLocal() const override { return true; }
  bool supportsNotif() const override { return false; }
  nixl_mem_list_t getSupportedMems() const override { return memories(); }
  nixl_status_t connect(const std::string &) override { return NIXL_SUCCESS; }
  nixl_status_t disconnect(const std::string &) override { return NIXL_SUCCESS; }
  nixl_status_t unloadMD(nixlBackendMD *) override { return NIXL_SUCCESS; }
  nixl_status_t loadLocalMD(nixlBackendMD *input, nixlBackendMD *&output) override {
    output = input;
    return NIXL_SUCCESS;
  }

  nixl_status_t registerMem(const nixlBlobDesc &region, const nixl_mem_t &type,
                            nixlBackendMD *&registration) override;
  nixl_status_t deregisterMem(nixlBackendMD *registration) override;
  nixl_status_t queryMem(const nixl_reg_dlist_t &objects,
                         std::vector<nixl_query_resp_t> &answers) const override;

  nixl_status_t prepXfer(const nixl_xfer_op_t &operation, const nixl_meta_dlist_t &local,
                         const nixl_meta_dlist_t &remote, const std::string &,
                         nixlBackendReqH *&request, const nixl_opt_b_args_t *) const override;
  nixl_status_t postXfer(const nixl_xfer_op_t &, const nixl_meta_dlist_t &,
                         const nixl_meta_dlist_t &, const std::string &, nixlBackendReqH *&request,
                         const nixl_opt_b_args_t *) const override;
  nixl_status_t checkXfer(nixlBackendReqH *request) const override;
  nixl_status_t releaseReqH(nixlBackendReqH *request) const override;

 private:
  std::unique_ptr<kvdock_namespace, void (*)(kvdock_namespace *)> space_{nullptr,
                                                                         kvdock_namespace_close};
  bool accepts_existing_ = false;
  // The agent's lock guards it, as it does the agent's own list.
  Registrations registrations_;
};

}  // namespace kvdock
