// The progress engine, and what all contexts and tasks have in common.

#include <sys/eventfd.h>
#include <unistd.h>

#include "double.h"

static void close_engine(struct doca_pe *pe) {
    close(pe->handle);
    free(pe);
}

doca_error_t doca_pe_create(struct doca_pe **out) {
    struct doca_pe *pe = zeroed(sizeof *pe);
    pe->handle = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (pe->handle < 0) {
        close_engine(pe);
        return DOCA_ERROR_INITIALIZATION;
    }
    *out = pe;
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_destroy(struct doca_pe *pe) {
    RULE(!pe->contexts, "the engine still has contexts");
    close_engine(pe);
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_connect_ctx(struct doca_pe *pe, struct doca_ctx *ctx) {
    ALONE(pe);
    IDLE(ctx);
    RULE(!ctx->pe, "the context has an engine already");
    ctx->pe = pe;
    ctx->next = pe->contexts;
    pe->contexts = ctx;
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_set_event_mode(struct doca_pe *pe, enum doca_pe_event_mode mode) {
    RULE(mode == DOCA_PE_EVENT_MODE_PROGRESS_ALL, "the mode is unknown");
    RULE(!pe->is_progressing, "a callback must not set the mode");
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_get_notification_handle(const struct doca_pe *pe,
                                             doca_notification_handle_t *handle) {
    *handle = pe->handle;
    return DOCA_SUCCESS;
}

static void notify(struct doca_ctx *ctx) {
    if (ctx->pe->is_armed && ctx->kind->has_work && ctx->kind->has_work(ctx))
        eventfd_write(ctx->pe->handle, 1);
}

static doca_error_t set_armed(struct doca_pe *pe, bool is_armed) {
    ALONE(pe);
    eventfd_read(pe->handle, &(eventfd_t){0});
    pe->is_armed = is_armed;
    for (struct doca_ctx *ctx = pe->contexts; ctx; ctx = ctx->next) notify(ctx);
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_request_notification(struct doca_pe *pe) {
    return set_armed(pe, true);
}

doca_error_t doca_pe_clear_notification(struct doca_pe *pe, doca_notification_handle_t handle) {
    (void)handle;
    return set_armed(pe, false);
}

// Flushes a task, in any order, so that the one at fault need not be the first to be reported.
static bool wind_down(struct doca_ctx *ctx) {
    struct doca_task *task = ctx->submitted;
    if (task) {
        for (uint32_t skips = random_below(4); skips && task->next; skips--) task = task->next;
        task_finish(task, DOCA_ERROR_IO_FAILED);
    } else if (!ctx->allocated) {
        if (ctx->kind->close) ctx->kind->close(ctx);
        ctx->state = DOCA_CTX_STATE_IDLE;
    } else {
        return false;
    }
    return true;
}

uint8_t doca_pe_progress(struct doca_pe *pe) {
    ALONE(pe);
    RULE(!pe->is_progressing, "a callback must not call for progress");
    RULE(!pe->is_armed, "the notification must be cleared before progress");
    pe->is_progressing = true;
    bool has_moved = false;
    for (struct doca_ctx *ctx = pe->contexts; ctx; ctx = ctx->next) {
        if (ctx->state == DOCA_CTX_STATE_STOPPING)
            has_moved |= random_below(4) && wind_down(ctx);
        else if (ctx->state != DOCA_CTX_STATE_IDLE)
            has_moved |= ctx->kind->step(ctx);
    }
    pe->is_progressing = false;
    return has_moved;
}

void ctx_init(struct doca_ctx *ctx, const struct kind *kind, struct doca_dev *dev) {
    *ctx = (struct doca_ctx){.kind = kind, .dev = dev, .state = DOCA_CTX_STATE_IDLE};
    dev->users++;
}

doca_error_t ctx_destroy(struct doca_ctx *ctx) {
    IDLE(ctx);
    if (ctx->pe) {
        ALONE(ctx->pe);
        RULE(!ctx->pe->is_progressing, "a callback must not destroy a context");
        struct doca_ctx **at = &ctx->pe->contexts;
        while (*at != ctx) at = &(*at)->next;
        *at = ctx->next;
    }
    ctx->dev->users--;
    free(ctx);
    return DOCA_SUCCESS;
}

doca_error_t doca_ctx_set_user_data(struct doca_ctx *ctx, union doca_data data) {
    IDLE(ctx);
    ctx->data = data;
    return DOCA_SUCCESS;
}

doca_error_t doca_ctx_get_user_data(const struct doca_ctx *ctx, union doca_data *data) {
    *data = ctx->data;
    return DOCA_SUCCESS;
}

doca_error_t doca_ctx_get_state(const struct doca_ctx *ctx, enum doca_ctx_states *state) {
    *state = ctx->state;
    return DOCA_SUCCESS;
}

doca_error_t doca_ctx_start(struct doca_ctx *ctx) {
    IDLE(ctx);
    RULE(ctx->pe && ctx->pool, "a context needs an engine and a pool of tasks");
    ALONE(ctx->pe);
    doca_error_t result = ctx->kind->start(ctx);
    if (result == DOCA_SUCCESS) ctx->state = DOCA_CTX_STATE_RUNNING;
    if (result == DOCA_ERROR_IN_PROGRESS) ctx->state = DOCA_CTX_STATE_STARTING;
    return result;
}

doca_error_t doca_ctx_stop(struct doca_ctx *ctx) {
    RULE(ctx->state == DOCA_CTX_STATE_RUNNING || ctx->state == DOCA_CTX_STATE_STARTING,
         "only a starting or running context can be stopped");
    ALONE(ctx->pe);
    bool is_at_once = !ctx->allocated && !ctx->kind->close;
    ctx->state = is_at_once ? DOCA_CTX_STATE_IDLE : DOCA_CTX_STATE_STOPPING;
    notify(ctx);
    return is_at_once ? DOCA_SUCCESS : DOCA_ERROR_IN_PROGRESS;
}

void doca_ctx_flush_tasks(struct doca_ctx *ctx) {
    RULE(ctx->state != DOCA_CTX_STATE_IDLE, "an idle context cannot be flushed");
    ALONE(ctx->pe);
    for (struct doca_task *task = ctx->submitted; task; task = task->next) task->is_flushed = true;
    notify(ctx);
}

void *task_new(struct doca_ctx *ctx, size_t size) {
    RULE(ctx->state == DOCA_CTX_STATE_RUNNING, "only a running context has tasks");
    ALONE(ctx->pe);
    if (ctx->allocated == ctx->pool) return NULL;
    ctx->allocated++;
    struct doca_task *task = zeroed(size);
    task->ctx = ctx;
    return task;
}

doca_error_t doca_task_submit_ex(struct doca_task *task, uint32_t flags) {
    struct doca_ctx *ctx = task->ctx;
    ALONE(ctx->pe);
    RULE(ctx->state == DOCA_CTX_STATE_RUNNING, "only a running context takes tasks");
    RULE(!task->is_submitted, "the task is in flight");
    doca_error_t result = ctx->kind->submit(task);
    if (result != DOCA_SUCCESS) return result;
    struct doca_task **at = &ctx->submitted;
    while (*at) at = &(*at)->next;
    *at = task;
    task->next = NULL;
    task->is_submitted = true;
    task->is_flushed = false;
    if (flags & DOCA_TASK_SUBMIT_FLAG_FLUSH) doca_ctx_flush_tasks(ctx);
    return DOCA_SUCCESS;
}

doca_error_t doca_task_submit(struct doca_task *task) {
    return doca_task_submit_ex(task, DOCA_TASK_SUBMIT_FLAG_FLUSH);
}

void task_finish(struct doca_task *task, doca_error_t status) {
    struct doca_task **at = &task->ctx->submitted;
    while (*at != task) at = &(*at)->next;
    *at = task->next;
    task->is_submitted = false;
    task->status = status;
    task->ctx->kind->report(task);
}

void doca_task_set_user_data(struct doca_task *task, union doca_data data) {
    RULE(!task->is_submitted, "the task is in flight");
    task->data = data;
}

doca_error_t doca_task_get_status(const struct doca_task *task) {
    return task->is_submitted ? DOCA_ERROR_IN_PROGRESS : task->status;
}

void doca_task_free(struct doca_task *task) {
    ALONE(task->ctx->pe);
    RULE(!task->is_submitted, "the task is in flight");
    task->ctx->allocated--;
    free(task);
}
