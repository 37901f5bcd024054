// One transfer of whole objects, which NIXL may post many times.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend/backend_aux.h"
#include "kvdock.h"

namespace kvdock {

// A registered object. A transfer names it by its device id.
struct Registration : nixlBackendMD {
  explicit Registration(const nixlBlobDesc &object)
      : nixlBackendMD(true), id(object.devId), key(object.metaInfo), length(object.len) {}
  uint64_t id;
  std::string key;
  // Zero if each transfer decides it.
  size_t length;
};
using Registrations = std::unordered_map<uint64_t, Registration>;

kvdock_object describe(const std::string &key, const std::vector<kvdock_piece> &pieces = {});

class Request : public nixlBackendReqH {
 public:
  // Throws a Failure unless the descriptors cover each of their objects whole, in order.
  Request(nixl_xfer_op_t operation, const nixl_meta_dlist_t &memory,
          const nixl_meta_dlist_t &objects, const Registrations &registrations);

  void post(const kvdock_namespace *space);
  // Throws a Failure once the transfer has ended without every object.
  bool is_done(bool accepts_existing) const;

 private:
  struct Object {
    uint64_t id;
    // A copy, because the registration may end first.
    std::string key;
    std::vector<kvdock_piece> pieces;
    size_t length;
  };

  bool is_read_;
  std::vector<Object> objects_;
  // Freeing it cancels it, and waits until nothing touches the memory.
  std::unique_ptr<kvdock_transfer, void (*)(kvdock_transfer *)> transfer_{nullptr,
                                                                          kvdock_transfer_free};
};

}  // namespace kvdock
