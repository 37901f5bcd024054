#include "request.h"

#include "failure.h"

namespace kvdock {
namespace {

// By its id, because a key may say what a prompt holds.
std::string object_named(uint64_t id) { return "the object with device id " + std::to_string(id); }

[[noreturn]] void refuse_part(uint64_t id) {
  throw Failure(NIXL_ERR_INVALID_PARAM, "the transfer does not cover " + object_named(id) +
                                            " whole; list its pieces in order, from 0 to its end");
}

}  // namespace

kvdock_object describe(const std::string &key, const std::vector<kvdock_piece> &pieces) {
  return {reinterpret_cast<const uint8_t *>(key.data()), key.size(), pieces.data(), pieces.size()};
}

Request::Request(nixl_xfer_op_t operation, const nixl_meta_dlist_t &memory,
                 const nixl_meta_dlist_t &objects, const Registrations &registrations)
    : is_read_(operation == NIXL_READ) {
  if (memory.getType() != DRAM_SEG || objects.getType() != OBJ_SEG) {
    throw Failure(NIXL_ERR_INVALID_PARAM, "the local side must be DRAM, and the remote side OBJ");
  }
  std::unordered_map<uint64_t, size_t> places;
  // NIXL has checked that the two lists have the same lengths.
  auto piece = memory.begin();
  for (const nixlMetaDesc &part : objects) {
    // Not `metadataP`, which dangles in a list that was prepared before a deregistration.
    const auto registered = registrations.find(part.devId);
    if (registered == registrations.end()) {
      throw Failure(NIXL_ERR_INVALID_PARAM, object_named(part.devId) + " is no longer registered");
    }
    const auto [place, is_new] = places.try_emplace(part.devId, objects_.size());
    if (is_new) objects_.push_back({part.devId, registered->second.key, {}, 0});
    Object &object = objects_[place->second];
    if (part.addr != object.length) refuse_part(object.id);
    object.pieces.push_back({reinterpret_cast<void *>(piece->addr), piece->len});
    object.length += piece->len;
    ++piece;
  }
  for (const Object &object : objects_) {
    const size_t whole = registrations.at(object.id).length;
    if (whole != 0 && object.length != whole) refuse_part(object.id);
  }
}

void Request::post(const kvdock_namespace *space) {
  transfer_.reset();
  std::vector<kvdock_object> described;
  for (const Object &object : objects_) described.push_back(describe(object.key, object.pieces));
  kvdock_transfer *started = nullptr;
  const auto start = is_read_ ? kvdock_load : kvdock_store;
  require(start(space, described.data(), described.size(), &started));
  transfer_.reset(started);
}

bool Request::is_done(bool accepts_existing) const {
  size_t moved = 0;
  const kvdock_status status = kvdock_transfer_wait(transfer_.get(), 0, &moved);
  if (status == KVDOCK_PENDING) return false;
  if (status == KVDOCK_MISS) {
    // Never NIXL_ERR_REMOTE_DISCONNECT, on which the agent forgets its own registrations.
    throw Failure(is_read_ ? NIXL_ERR_NOT_FOUND : NIXL_ERR_BACKEND,
                  object_named(objects_.at(moved).id) +
                      (is_read_ ? " was not read: " : " was not written: ") + kvdock_last_error());
  }
  require(status);

  // A caller that reuses keys would otherwise read the old bytes as the new.
  size_t existing = 0;
  require(kvdock_transfer_existing(transfer_.get(), &existing));
  if (existing > 0 && !accepts_existing) {
    throw Failure(NIXL_ERR_NOT_ALLOWED,
                  std::to_string(existing) +
                      " of the objects exist already, and keep their old "
                      "bytes; if a key always stands for the same content, set if_exists to keep");
  }
  return true;
}

}  // namespace kvdock
