// What the parts of the double share.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#define NAME_SIZE 64
#define RECV_QUEUE 8192

enum setting {
    MESSAGE, COPY, SEND_TASKS, DMA_TASKS, CLIENTS, SEED,
    DMA_FAIL, RESTART_FAIL, SEND_FAIL, SEND_LOSE, SEND_AGAIN, DISCONNECT_AGAIN,
    SETTINGS,
};
uint32_t setting(enum setting);
// Counts a chance for a fault, and says whether to take it.
bool strikes(enum setting);
uint32_t random_below(uint32_t);
void *zeroed(size_t);

_Noreturn void broken(const char *call, const char *rule);
#define RULE(holds, rule) ((holds) ? (void)0 : broken(__func__, rule))

// Aborts if a second thread comes in before the scope ends.
struct guard {
    _Atomic(void *) thread;
    unsigned depth;
};
struct guard *enter(struct guard *, const char *call);
void leave(struct guard **);
#define ALONE(in) struct guard *alone __attribute__((cleanup(leave))) = enter(&(in)->guard, __func__)

struct doca_devinfo {
    const char *address;
    bool is_dpu;
};
struct doca_dev {
    struct doca_devinfo *info;
    atomic_uint users;
};
struct doca_dev_rep {
    struct doca_dev *dev;
    atomic_uint users;
};

struct doca_buf {
    struct doca_buf_inventory *inventory;
    struct doca_mmap *mmap;
    uintptr_t end, data;
    size_t data_length;
    unsigned tasks;
};
// Checks that the device may copy between the two.
void check_copy(const struct doca_dev *, const struct doca_buf *from, const struct doca_buf *to);
// Writes the first bytes of one's data after the other's data. False if the export is gone.
bool append(const struct doca_buf *from, const struct doca_buf *to, size_t length);

struct doca_pe {
    struct guard guard;
    struct doca_ctx *contexts;
    // It is readable only while armed.
    int handle;
    bool is_armed, is_progressing;
};

struct doca_task {
    struct doca_ctx *ctx;
    struct doca_task *next;
    union doca_data data;
    doca_error_t status;
    bool is_submitted, is_flushed;
};

struct kind {
    doca_error_t (*start)(struct doca_ctx *);
    doca_error_t (*submit)(struct doca_task *);
    // Does one thing, if there is one to do.
    bool (*step)(struct doca_ctx *);
    // Whether to notify. Null for a kind that never does.
    bool (*has_work)(struct doca_ctx *);
    void (*close)(struct doca_ctx *);
    void (*report)(struct doca_task *);
};

struct doca_ctx {
    const struct kind *kind;
    struct doca_dev *dev;
    struct doca_pe *pe;
    struct doca_ctx *next;
    struct doca_task *submitted;
    enum doca_ctx_states state;
    union doca_data data;
    uint32_t pool, allocated;
};
#define IDLE(ctx) RULE((ctx)->state == DOCA_CTX_STATE_IDLE, "the context must be idle")
void ctx_init(struct doca_ctx *, const struct kind *, struct doca_dev *);
doca_error_t ctx_destroy(struct doca_ctx *);
// Null if the pool is empty.
void *task_new(struct doca_ctx *, size_t);
void task_finish(struct doca_task *, doca_error_t);
