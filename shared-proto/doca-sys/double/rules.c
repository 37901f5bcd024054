// The double's settings, and how it reports a broken rule.
//
// KVDOCK_DOCA_DOUBLE is a list such as `dma_fail=50,message=256`. A fault's number N makes every
// Nth chance in the process fail.

#include <pthread.h>
#include <stdio.h>

#include "double.h"

static struct {
    const char *name;
    uint32_t value;
    atomic_uint chances;
} settings[SETTINGS] = {
    [MESSAGE] = {.name = "message", .value = 4080},
    [COPY] = {.name = "copy", .value = 2 << 20},
    [SEND_TASKS] = {.name = "send_tasks", .value = 8192},
    [DMA_TASKS] = {.name = "dma_tasks", .value = 8192},
    [CLIENTS] = {.name = "clients", .value = 512},
    // Of the order in which copies end.
    [SEED] = {.name = "seed", .value = 1},
    // A copy fails halfway and stops its context, which flushes the others.
    [DMA_FAIL] = {.name = "dma_fail"},
    // A DMA context that has run before does not start.
    [RESTART_FAIL] = {.name = "restart_fail"},
    // A send fails and stops its context, which ends all of its connections.
    [SEND_FAIL] = {.name = "send_fail"},
    // A send fails, and those after it go out.
    [SEND_LOSE] = {.name = "send_lose"},
    [SEND_AGAIN] = {.name = "send_again"},
    [DISCONNECT_AGAIN] = {.name = "disconnect_again"},
};

static void read_settings(void) {
    fputs("kvdock-doca-double: this build has a test double in place of DOCA\n", stderr);
    const char *text = getenv("KVDOCK_DOCA_DOUBLE");
    while (text && *text) {
        char name[32];
        unsigned value, at = 0;
        int length;
        RULE(sscanf(text, " %31[a-z_]=%u%n", name, &value, &length) == 2,
             "KVDOCK_DOCA_DOUBLE must be a list such as dma_fail=50,message=256");
        while (at < SETTINGS && strcmp(settings[at].name, name)) at++;
        RULE(at < SETTINGS, "KVDOCK_DOCA_DOUBLE names an unknown setting; see double/rules.c");
        settings[at].value = value;
        text += length + (text[length] == ',');
    }
}

uint32_t setting(enum setting which) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_settings);
    return settings[which].value;
}

bool strikes(enum setting fault) {
    return setting(fault) && ++settings[fault].chances % setting(fault) == 0;
}

uint32_t random_below(uint32_t bound) {
    static _Thread_local uint64_t state;
    state = state * 6364136223846793005u + 2 * (uint64_t)setting(SEED) + 1;
    return (state >> 33) % bound;
}

void *zeroed(size_t size) {
    void *memory = calloc(1, size);
    RULE(memory, "out of memory");
    return memory;
}

void broken(const char *call, const char *rule) {
    fprintf(stderr, "kvdock-doca-double: %s: %s\n", call, rule);
    abort();
}

struct guard *enter(struct guard *guard, const char *call) {
    static _Thread_local char self;
    void *other = NULL;
    if (!atomic_compare_exchange_strong(&guard->thread, &other, &self) && other != &self)
        broken(call, "only one thread at a time may use an object");
    guard->depth++;
    return guard;
}

void leave(struct guard **guard) {
    if (--(*guard)->depth == 0) (*guard)->thread = NULL;
}

const char *doca_error_get_descr(doca_error_t error) {
    switch (error) {
    case DOCA_SUCCESS: return "no error";
    case DOCA_ERROR_AGAIN: return "try again";
    case DOCA_ERROR_CONNECTION_ABORTED: return "no connection";
    case DOCA_ERROR_INITIALIZATION: return "cannot start";
    case DOCA_ERROR_INVALID_VALUE: return "bad value";
    case DOCA_ERROR_IN_PROGRESS: return "under way";
    case DOCA_ERROR_IO_FAILED: return "the transfer failed";
    case DOCA_ERROR_NOT_SUPPORTED: return "unsupported";
    case DOCA_ERROR_NO_MEMORY: return "none left";
    }
    return "unknown";
}
