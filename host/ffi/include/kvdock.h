/* kvdock's whole-block C interface. Generated from host/ffi/src by cbindgen. */

#ifndef KVDOCK_H
#define KVDOCK_H

#include <stddef.h>
#include <stdint.h>

/**
 * What a function returns. After anything but `KVDOCK_OK`, `kvdock_last_error` has the cause.
 *
 * Every pointer that a function takes must be valid or null. A null one is
 * `KVDOCK_INVALID_ARGUMENT` unless its description allows it. Any thread may use any handle.
 */
enum kvdock_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  KVDOCK_OK = 0,
  /**
   * The transfer is not done yet.
   */
  KVDOCK_PENDING = 1,
  /**
   * Not every block was moved, or the node gave no answer. Compute the rest.
   */
  KVDOCK_MISS = 2,
  KVDOCK_INVALID_ARGUMENT = 3,
  /**
   * The prompt does not fill one of the blocks. Only full blocks are cached.
   */
  KVDOCK_PARTIAL_BLOCK = 4,
  /**
   * A block's pieces do not add up to the identity's `block_bytes`.
   */
  KVDOCK_WRONG_LAYOUT = 5,
  /**
   * The token file cannot be used, or the system refused a thread.
   */
  KVDOCK_SETUP_FAILED = 6,
  /**
   * A fault in kvdock itself.
   */
  KVDOCK_INTERNAL_ERROR = 7,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum kvdock_status kvdock_status;
#else
typedef int32_t kvdock_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * Memory that saves the second copy on every link but TCP, which needs none. Make a few large
 * ones and keep them. A forked child must make its own.
 *
 * If a transfer fails while the node is frozen in the middle of a copy, that copy may still land.
 * After a `KVDOCK_MISS` or a cancel, therefore, leave the transfer's part of the buffer unused
 * until `kvdock_buffer_reclaim` succeeds. Every transfer on the buffer misses until then.
 */
typedef struct kvdock_buffer kvdock_buffer;

/**
 * The blocks of one identity.
 */
typedef struct kvdock_cache kvdock_cache;

/**
 * Keeps connections to a node. It does not survive a fork.
 */
typedef struct kvdock_client kvdock_client;

/**
 * The objects under one name. Python's `client.namespace(name)` has the same ones.
 */
typedef struct kvdock_namespace kvdock_namespace;

/**
 * Memory of your own, such as a pinned pool, that a node on RDMA copies to and from by itself. On
 * other links it costs the second copy as before. Nothing touches it after a transfer has ended.
 */
typedef struct kvdock_registration kvdock_registration;

/**
 * Blocks on their way to or from the cache. Their memory must stay valid and be left alone until
 * it is done.
 */
typedef struct kvdock_transfer kvdock_transfer;

/**
 * Which of a model's layers or KV heads a part holds.
 */
typedef struct kvdock_share {
  uint32_t first;
  uint32_t count;
  uint32_t total;
} kvdock_share;

/**
 * Everything that changes a block's bytes. A content id is `scheme:digest`, with 32 or more
 * lowercase hex digits.
 */
typedef struct kvdock_identity {
  /**
   * `sizeof(kvdock_identity)`, so that later versions can add fields.
   */
  size_t struct_size;
  /**
   * Null stands for "default".
   */
  const char *trust_domain;
  /**
   * A content id.
   */
  const char *weights;
  /**
   * A content id, or null for none.
   */
  const char *adapter;
  /**
   * A content id.
   */
  const char *model_config;
  /**
   * A content id.
   */
  const char *tokenizer;
  const char *dtype;
  /**
   * Null for none.
   */
  const char *quantization;
  /**
   * How a block's bytes are ordered, in the engine's own words.
   */
  const char *layout;
  uint32_t cache_group;
  uint32_t tokens_per_block;
  struct kvdock_share layers;
  struct kvdock_share heads;
  /**
   * The size of every block.
   */
  size_t block_bytes;
} kvdock_identity;

/**
 * A prompt, from its first token on.
 */
typedef struct kvdock_prompt {
  const uint32_t *tokens;
  size_t token_count;
  /**
   * Whatever else changes this prompt's blocks. It may be empty. `kvdock_erase` cannot find
   * blocks by it, so give an end user's salt to `kvdock_with_cache_salt`.
   */
  const uint8_t *salt;
  size_t salt_length;
} kvdock_prompt;

/**
 * Part of a block, in host memory.
 */
typedef struct kvdock_piece {
  void *data;
  size_t length;
} kvdock_piece;

/**
 * A block with a key of the caller's own, and where it is in memory. The description is copied.
 */
typedef struct kvdock_object {
  /**
   * It must not be empty.
   */
  const uint8_t *key;
  size_t key_length;
  const struct kvdock_piece *pieces;
  size_t piece_count;
} kvdock_object;

/**
 * Consecutive blocks of a prompt, and where each is in memory. The description is copied.
 */
typedef struct kvdock_blocks {
  /**
   * The first one's position in the prompt.
   */
  size_t first;
  size_t count;
  /**
   * `count` times `pieces_per_block` of them, block after block.
   */
  const struct kvdock_piece *pieces;
  size_t pieces_per_block;
} kvdock_blocks;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The cause of this thread's last status other than `KVDOCK_OK`. Valid until its next call.
 */
const char *kvdock_last_error(void);

/**
 * Makes a client. It connects on first use, so the node may be down.
 *
 * A null `server` or `token_file` stands for `KVDOCK_SERVER` or `KVDOCK_TOKEN_FILE`, or else the
 * default node's. `timeout_ms` bounds every call; 0 stands for 5 seconds.
 */
kvdock_status kvdock_client_open(const char *server,
                                 const char *token_file,
                                 uint32_t timeout_ms,
                                 struct kvdock_client **client);

/**
 * Frees a client, which may be null. Its caches and transfers stay usable.
 */
void kvdock_client_close(struct kvdock_client *client);

/**
 * Opens the blocks of `identity`, which is copied.
 */
kvdock_status kvdock_cache_open(const struct kvdock_client *client,
                                const struct kvdock_identity *identity,
                                struct kvdock_cache **cache);

/**
 * Opens another handle on the same identity, for the blocks of one end user.
 */
kvdock_status kvdock_with_cache_salt(const struct kvdock_cache *cache,
                                     const uint8_t *cache_salt,
                                     size_t length,
                                     struct kvdock_cache **salted);

/**
 * Frees a cache handle, which may be null. Its transfers stay usable.
 */
void kvdock_cache_close(struct kvdock_cache *cache);

/**
 * Sets `blocks` to the number of the prompt's leading blocks that are cached now.
 *
 * It is `KVDOCK_MISS` only if the node gave no answer; `blocks` is set then too.
 */
kvdock_status kvdock_lookup(const struct kvdock_cache *cache,
                            const struct kvdock_prompt *prompt,
                            size_t *blocks);

/**
 * Keeps a prompt's blocks ahead of the tenant's others for `time_ms`. They need not be stored yet.
 *
 * A null `session_id` stands for this very prompt, here and in the functions below. They all give
 * `KVDOCK_MISS` if the node refuses or does not answer.
 */
kvdock_status kvdock_retain(const struct kvdock_cache *cache,
                            const struct kvdock_prompt *prompt,
                            uint32_t time_ms,
                            const char *session_id);

/**
 * Retains a prompt's blocks until they are released.
 */
kvdock_status kvdock_pin(const struct kvdock_cache *cache,
                         const struct kvdock_prompt *prompt,
                         const char *session_id);

/**
 * Ends what `session_id` retains or pins, and has those blocks and the prompt's evicted first.
 * `prompt` may be null.
 */
kvdock_status kvdock_release(const struct kvdock_cache *cache,
                             const struct kvdock_prompt *prompt,
                             const char *session_id);

/**
 * Starts to bring a prompt's blocks from flash or the cold tier into the node's memory.
 */
kvdock_status kvdock_prefetch(const struct kvdock_cache *cache, const struct kvdock_prompt *prompt);

/**
 * Erases the tenant's blocks that were stored through `kvdock_with_cache_salt` with this salt, of
 * every model. After `KVDOCK_MISS` some may be left, so call it again.
 */
kvdock_status kvdock_erase(const struct kvdock_client *client,
                           const uint8_t *cache_salt,
                           size_t length);

/**
 * Makes a buffer of `length` zeroed bytes, up to 1 TiB. `data` is set to the first, which is on a
 * page boundary.
 */
kvdock_status kvdock_buffer_new(size_t length, struct kvdock_buffer **buffer, void **data);

/**
 * It is `KVDOCK_OK` if no node can still write to the buffer for a transfer that has ended, and
 * `KVDOCK_PENDING` until that node has answered or exited. It never waits.
 */
kvdock_status kvdock_buffer_reclaim(const struct kvdock_buffer *buffer);

/**
 * Frees a buffer, which may be null, once its transfers have ended. It need not be reclaimed.
 */
void kvdock_buffer_free(struct kvdock_buffer *buffer);

/**
 * Registers writable memory, of which no byte is registered or in a buffer. It must stay mapped
 * until `kvdock_unregister`. Its first transfer on RDMA locks all of it.
 */
kvdock_status kvdock_register(void *data, size_t length, struct kvdock_registration **registration);

/**
 * Ends a registration, which may be null, once the transfers on its memory have ended.
 */
void kvdock_unregister(struct kvdock_registration *registration);

/**
 * Opens the objects under `name`. kvdock cannot tell what they hold, so the name and the keys
 * must cover everything that changes their bytes, such as the weights and the layout.
 */
kvdock_status kvdock_namespace_open(const struct kvdock_client *client,
                                    const char *name,
                                    struct kvdock_namespace **opened);

/**
 * Frees a namespace handle, which may be null. Its transfers stay usable.
 */
void kvdock_namespace_close(struct kvdock_namespace *space);

/**
 * Sets each of `count` `lengths` to the size of that object, or to 0 if it is not cached now.
 * It reads only the objects' keys.
 *
 * It is `KVDOCK_MISS` only if a node gave no answer; `lengths` are set then too.
 */
kvdock_status kvdock_find(const struct kvdock_namespace *space,
                          const struct kvdock_object *objects,
                          size_t count,
                          size_t *lengths);

/**
 * Starts storing objects. One whose key is cached already keeps its old bytes and counts as
 * stored; `kvdock_transfer_existing` tells whether there were any.
 */
kvdock_status kvdock_store(const struct kvdock_namespace *space,
                           const struct kvdock_object *objects,
                           size_t count,
                           struct kvdock_transfer **transfer);

/**
 * Starts loading objects into pieces that do not overlap. An object of another size than its
 * pieces is a miss. Only the objects that `kvdock_transfer_wait` counts may be used.
 */
kvdock_status kvdock_load(const struct kvdock_namespace *space,
                          const struct kvdock_object *objects,
                          size_t count,
                          struct kvdock_transfer **transfer);

/**
 * Starts storing blocks. One that is cached already stays as it is, and counts as stored.
 */
kvdock_status kvdock_export(const struct kvdock_cache *cache,
                            const struct kvdock_prompt *prompt,
                            const struct kvdock_blocks *blocks,
                            struct kvdock_transfer **transfer);

/**
 * Starts loading blocks into pieces that do not overlap. Only the blocks that
 * `kvdock_transfer_wait` counts may be used; the others' memory may hold anything.
 */
kvdock_status kvdock_import(const struct kvdock_cache *cache,
                            const struct kvdock_prompt *prompt,
                            const struct kvdock_blocks *blocks,
                            struct kvdock_transfer **transfer);

/**
 * Waits at most `timeout_ms` for a transfer; 0 only looks.
 *
 * Unless it is `KVDOCK_PENDING`, the transfer is done, and `blocks` is the number of its leading
 * blocks that were moved whole. `KVDOCK_OK` means all of them.
 */
kvdock_status kvdock_transfer_wait(const struct kvdock_transfer *transfer,
                                   uint32_t timeout_ms,
                                   size_t *blocks);

/**
 * Sets `blocks` to how many blocks a finished export or store found cached, and left as they were.
 */
kvdock_status kvdock_transfer_existing(const struct kvdock_transfer *transfer, size_t *blocks);

/**
 * Ends a transfer, which may be null. Once this returns, nothing touches its memory, unless that
 * is in a `kvdock_buffer` that has yet to be reclaimed.
 */
void kvdock_transfer_cancel(const struct kvdock_transfer *transfer);

/**
 * Cancels a transfer if it is not done, and frees it. It may be null.
 */
void kvdock_transfer_free(struct kvdock_transfer *transfer);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KVDOCK_H */
