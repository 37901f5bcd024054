/* Plays an engine against a real node. Arguments: address, token file, the node's process id. */

#define _POSIX_C_SOURCE 200809L

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kvdock.h"

enum { LAYERS = 4, PAGE = 256 << 10, TOKENS_PER_BLOCK = 16, BLOCKS = 200, PATIENCE_MS = 30000 };

#define CHECK(condition)                                                                 \
  do {                                                                                   \
    if (!(condition)) {                                                                  \
      fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, kvdock_last_error()); \
      exit(1);                                                                           \
    }                                                                                    \
  } while (0)

/* A paged KV cache: one tensor for each layer. */
typedef unsigned char Kv[LAYERS][BLOCKS][PAGE];

static Kv computed, restored;
static kvdock_piece pieces[BLOCKS * LAYERS];
/* The last block lacks a token. */
static uint32_t tokens[(BLOCKS + 1) * TOKENS_PER_BLOCK - 1];
static const kvdock_prompt prompt = {tokens, sizeof tokens / sizeof *tokens, NULL, 0};

static const kvdock_identity model = {
    .struct_size = sizeof model,
    .weights = "git:0123456789abcdef0123456789abcdef01234567",
    .model_config = "git:0123456789abcdef0123456789abcdef01234567",
    .tokenizer = "git:0123456789abcdef0123456789abcdef01234567",
    .dtype = "bfloat16",
    .layout = "layer,kv,token,head,dim",
    .tokens_per_block = TOKENS_PER_BLOCK,
    .layers = {0, LAYERS, LAYERS},
    .heads = {0, 8, 8},
    .block_bytes = LAYERS * PAGE,
};

static kvdock_blocks describe(Kv kv, size_t first, size_t count) {
  for (size_t n = 0; n < count * LAYERS; n++) {
    pieces[n] = (kvdock_piece){kv[n % LAYERS][(first + n / LAYERS) % BLOCKS], PAGE};
  }
  return (kvdock_blocks){first, count, pieces, LAYERS};
}

static int is_restored(size_t blocks) {
  for (int layer = 0; layer < LAYERS; layer++) {
    if (memcmp(computed[layer], restored[layer], blocks * PAGE) != 0) return 0;
  }
  return 1;
}

static size_t finish(kvdock_transfer *transfer, kvdock_status expected) {
  size_t moved;
  CHECK(kvdock_transfer_wait(transfer, PATIENCE_MS, &moved) == expected);
  kvdock_transfer_free(transfer);
  return moved;
}

static size_t cached(const kvdock_cache *cache, const kvdock_prompt *of) {
  size_t blocks;
  CHECK(kvdock_lookup(cache, of, &blocks) == KVDOCK_OK);
  return blocks;
}

static void whole_blocks_come_back(const kvdock_cache *cache) {
  kvdock_transfer *transfer;
  CHECK(cached(cache, &prompt) == 0);
  kvdock_blocks blocks = describe(computed, 0, 3);
  CHECK(kvdock_export(cache, &prompt, &blocks, &transfer) == KVDOCK_OK);
  CHECK(finish(transfer, KVDOCK_OK) == 3 && cached(cache, &prompt) == 3);

  blocks = describe(restored, 0, 5);
  CHECK(kvdock_import(cache, &prompt, &blocks, &transfer) == KVDOCK_OK);
  CHECK(finish(transfer, KVDOCK_MISS) == 3 && is_restored(3));

  blocks = describe(computed, 2, BLOCKS - 2);
  CHECK(kvdock_export(cache, &prompt, &blocks, &transfer) == KVDOCK_OK);
  CHECK(finish(transfer, KVDOCK_OK) == BLOCKS - 2 && cached(cache, &prompt) == BLOCKS);
  kvdock_prompt salted = {tokens, prompt.token_count, (const uint8_t *)"salt", 4};
  CHECK(cached(cache, &salted) == 0);
}

static void a_partial_block_is_refused(const kvdock_cache *cache) {
  kvdock_transfer *transfer;
  kvdock_blocks blocks = describe(computed, BLOCKS - 1, 2);
  CHECK(kvdock_export(cache, &prompt, &blocks, &transfer) == KVDOCK_PARTIAL_BLOCK && !transfer);
  CHECK(kvdock_import(cache, &prompt, &blocks, &transfer) == KVDOCK_PARTIAL_BLOCK);
  CHECK(strstr(kvdock_last_error(), "fills only 200 blocks"));
}

static void a_wrong_layout_is_never_a_hit(const kvdock_client *client, const kvdock_cache *cache) {
  kvdock_transfer *transfer;
  kvdock_blocks blocks = describe(restored, 0, 2);
  pieces[LAYERS].length -= 2;
  CHECK(kvdock_import(cache, &prompt, &blocks, &transfer) == KVDOCK_WRONG_LAYOUT);

  kvdock_identity others[2] = {model, model};
  others[0].layout = "layer,kv,head,token,dim";
  others[1].block_bytes = PAGE;
  for (int n = 0; n < 2; n++) {
    kvdock_cache *other;
    CHECK(kvdock_cache_open(client, &others[n], &other) == KVDOCK_OK);
    blocks = describe(restored, 0, 1);
    blocks.pieces_per_block = others[n].block_bytes / PAGE;
    CHECK(cached(other, &prompt) == 0);
    CHECK(kvdock_import(other, &prompt, &blocks, &transfer) == KVDOCK_OK);
    kvdock_cache_close(other);
    CHECK(finish(transfer, KVDOCK_MISS) == 0);
  }
}

static void bad_arguments_are_named(const kvdock_client *client, const kvdock_cache *cache) {
  kvdock_client *no_client;
  CHECK(kvdock_client_open("", "/no/such/token", 0, &no_client) == KVDOCK_SETUP_FAILED);
  kvdock_cache *no_cache;
  kvdock_identity identity = model;
  identity.weights = "/models/llama";
  CHECK(kvdock_cache_open(client, &identity, &no_cache) == KVDOCK_INVALID_ARGUMENT && !no_cache);
  CHECK(strstr(kvdock_last_error(), "`weights` is not a content id"));
  identity.struct_size = 8;
  CHECK(kvdock_cache_open(client, &identity, &no_cache) == KVDOCK_INVALID_ARGUMENT);
  CHECK(strstr(kvdock_last_error(), "struct_size"));

  size_t count;
  kvdock_transfer *transfer;
  CHECK(kvdock_lookup(cache, NULL, &count) == KVDOCK_INVALID_ARGUMENT);
  CHECK(kvdock_lookup(cache, &prompt, NULL) == KVDOCK_INVALID_ARGUMENT);
  kvdock_blocks blocks = {0, 2, pieces, (size_t)-1};
  CHECK(kvdock_export(cache, &prompt, &blocks, &transfer) == KVDOCK_INVALID_ARGUMENT);
  kvdock_transfer_free(NULL);
}

static void an_end_user_is_retained_and_erased(const kvdock_client *client,
                                               const kvdock_cache *cache) {
  const uint8_t salt[] = {'a', 'n', 'n'};
  kvdock_cache *own;
  kvdock_transfer *transfer;
  size_t moved;
  CHECK(kvdock_with_cache_salt(cache, salt, sizeof salt, &own) == KVDOCK_OK);
  CHECK(cached(own, &prompt) == 0);
  kvdock_blocks blocks = describe(computed, 0, 2);
  CHECK(kvdock_export(own, &prompt, &blocks, &transfer) == KVDOCK_OK);
  CHECK(kvdock_transfer_wait(transfer, PATIENCE_MS, &moved) == KVDOCK_OK);
  kvdock_transfer_free(transfer);
  CHECK(kvdock_retain(own, &prompt, 60000, "chat") == KVDOCK_OK);
  CHECK(kvdock_pin(own, &prompt, NULL) == KVDOCK_OK);
  CHECK(kvdock_prefetch(own, &prompt) == KVDOCK_OK);
  CHECK(kvdock_release(own, NULL, "chat") == KVDOCK_OK);
  CHECK(kvdock_pin(own, NULL, NULL) == KVDOCK_INVALID_ARGUMENT);
  CHECK(cached(own, &prompt) == 2);
  CHECK(kvdock_erase(client, salt, 0) == KVDOCK_INVALID_ARGUMENT);
  CHECK(kvdock_erase(client, salt, sizeof salt) == KVDOCK_OK);
  CHECK(cached(own, &prompt) == 0 && cached(cache, &prompt) == BLOCKS);
  kvdock_cache_close(own);
}

static void objects_come_back_by_key(const kvdock_client *client) {
  kvdock_namespace *space;
  kvdock_transfer *transfer;
  char first[] = "hello", second[] = "other", copy[sizeof first] = "";
  size_t lengths[2] = {1, 1}, existing;
  kvdock_piece piece = {first, sizeof first};
  const kvdock_object objects[] = {{(const uint8_t *)"a", 1, &piece, 1},
                                   {(const uint8_t *)"b", 1, &piece, 1}};
  CHECK(kvdock_namespace_open(client, "", &space) == KVDOCK_INVALID_ARGUMENT);
  CHECK(kvdock_namespace_open(client, "objects", &space) == KVDOCK_OK);
  for (size_t round = 0; round < 2; round++, piece.data = second) {
    CHECK(kvdock_store(space, objects, 1, &transfer) == KVDOCK_OK);
    CHECK(kvdock_transfer_wait(transfer, PATIENCE_MS, &existing) == KVDOCK_OK);
    CHECK(kvdock_transfer_existing(transfer, &existing) == KVDOCK_OK && existing == round);
    kvdock_transfer_free(transfer);
  }
  CHECK(kvdock_find(space, objects, 2, lengths) == KVDOCK_OK);
  CHECK(lengths[0] == sizeof first && lengths[1] == 0);
  CHECK(kvdock_find(space, objects, 2, NULL) == KVDOCK_INVALID_ARGUMENT);

  piece.data = copy;
  CHECK(kvdock_load(space, objects, 1, &transfer) == KVDOCK_OK);
  CHECK(finish(transfer, KVDOCK_OK) == 1 && strcmp(copy, first) == 0);
  CHECK(kvdock_load(space, objects, 2, &transfer) == KVDOCK_INVALID_ARGUMENT);
  CHECK(strstr(kvdock_last_error(), "overlap"));
  piece.length--;
  CHECK(kvdock_load(space, objects, 1, &transfer) == KVDOCK_OK);
  CHECK(finish(transfer, KVDOCK_MISS) == 0);
  piece.length = 0;
  CHECK(kvdock_store(space, objects, 1, &transfer) == KVDOCK_INVALID_ARGUMENT);
  kvdock_namespace_close(space);
}

static void load_into(const kvdock_cache *cache, unsigned char *memory) {
  kvdock_transfer *transfer;
  const kvdock_piece whole = {memory, LAYERS * PAGE};
  CHECK(kvdock_import(cache, &prompt, &(kvdock_blocks){1, 1, &whole, 1}, &transfer) == KVDOCK_OK);
  CHECK(finish(transfer, KVDOCK_OK) == 1);
  for (int layer = 0; layer < LAYERS; layer++) {
    CHECK(memcmp(memory + layer * PAGE, computed[layer][1], PAGE) == 0);
  }
}

static void blocks_come_back_into_shared_and_registered_memory(const kvdock_cache *cache) {
  kvdock_buffer *buffer;
  kvdock_registration *registration, *other;
  void *data;
  CHECK(kvdock_buffer_new(SIZE_MAX, &buffer, &data) == KVDOCK_SETUP_FAILED && !buffer && !data);
  CHECK(kvdock_buffer_new(LAYERS * PAGE, &buffer, &data) == KVDOCK_OK);
  load_into(cache, data);
  CHECK(kvdock_buffer_reclaim(buffer) == KVDOCK_OK);
  /* It is refused because the shim knows these bytes for a shared buffer's. */
  CHECK(kvdock_register(data, 1, &other) == KVDOCK_INVALID_ARGUMENT && !other);
  kvdock_buffer_free(buffer);

  CHECK(kvdock_register(NULL, 1, &other) == KVDOCK_INVALID_ARGUMENT);
  CHECK(kvdock_register(restored, sizeof restored, &registration) == KVDOCK_OK);
  CHECK(kvdock_register(restored[1], 1, &other) == KVDOCK_INVALID_ARGUMENT);
  load_into(cache, (unsigned char *)restored + 1);
  kvdock_unregister(registration);
  CHECK(kvdock_register(restored[1], 1, &other) == KVDOCK_OK);
  kvdock_unregister(other);
}

static void a_cancel_leaves_the_memory_alone(const kvdock_cache *cache, int node) {
  kvdock_transfer *transfer;
  size_t moved;
  kvdock_status status;
  /* Stop the node between the first byte and the last. It is tried again if it was too late. */
  do {
    memset(restored, 0, sizeof restored);
    kvdock_blocks blocks = describe(restored, 0, BLOCKS);
    CHECK(kvdock_import(cache, &prompt, &blocks, &transfer) == KVDOCK_OK);
    while (*(volatile unsigned char *)restored[0][0] == 0) {
    }
    CHECK(kill(node, SIGSTOP) == 0);
    kvdock_transfer_cancel(transfer);
    status = kvdock_transfer_wait(transfer, 0, &moved);
    CHECK(status != KVDOCK_PENDING && is_restored(moved));
    memset(restored, 0, sizeof restored);
    CHECK(kill(node, SIGCONT) == 0);
    kvdock_transfer_free(transfer);
  } while (status == KVDOCK_OK);
  CHECK(moved < BLOCKS && strstr(kvdock_last_error(), "cancelled"));

  CHECK(cached(cache, &prompt) == BLOCKS);
  const unsigned char *bytes = (const unsigned char *)restored;
  CHECK(bytes[0] == 0 && memcmp(bytes, bytes + 1, sizeof restored - 1) == 0);
}

int main(int argc, char **argv) {
  CHECK(argc == 4);
  for (size_t n = 0; n < prompt.token_count; n++) tokens[n] = (uint32_t)n;
  unsigned char *bytes = (unsigned char *)computed;
  for (size_t n = 0; n < sizeof computed; n++) bytes[n] = (unsigned char)(1 + n % 251);

  kvdock_client *client;
  kvdock_cache *cache;
  CHECK(kvdock_client_open(argv[1], argv[2], PATIENCE_MS, &client) == KVDOCK_OK);
  CHECK(kvdock_cache_open(client, &model, &cache) == KVDOCK_OK);
  whole_blocks_come_back(cache);
  a_partial_block_is_refused(cache);
  a_wrong_layout_is_never_a_hit(client, cache);
  bad_arguments_are_named(client, cache);
  an_end_user_is_retained_and_erased(client, cache);
  objects_come_back_by_key(client);
  blocks_come_back_into_shared_and_registered_memory(cache);
  kvdock_client_close(client);
  a_cancel_leaves_the_memory_alone(cache, atoi(argv[3]));
  kvdock_cache_close(cache);
  puts("done");
  return 0;
}
