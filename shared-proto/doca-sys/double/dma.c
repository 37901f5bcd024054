// DMA. A copy happens only when it is reported, which may be late and out of order.

#include "double.h"

#define REORDERING 8

struct doca_dma {
    struct doca_ctx ctx;
    on_copied on_done, on_failed;
    bool has_run;
};

struct doca_dma_task_memcpy {
    struct doca_task task;
    struct doca_buf *from, *to;
};

static doca_error_t start(struct doca_ctx *ctx) {
    struct doca_dma *dma = (struct doca_dma *)ctx;
    if (dma->has_run && strikes(RESTART_FAIL)) return DOCA_ERROR_INITIALIZATION;
    dma->has_run = true;
    return DOCA_SUCCESS;
}

static doca_error_t submit(struct doca_task *task) {
    struct doca_dma_task_memcpy *copy = (struct doca_dma_task_memcpy *)task;
    check_copy(task->ctx->dev, copy->from, copy->to);
    copy->from->tasks++;
    copy->to->tasks++;
    return DOCA_SUCCESS;
}

static bool has_work(struct doca_ctx *ctx) {
    return ctx->submitted && ctx->submitted->is_flushed;
}

static bool step(struct doca_ctx *ctx) {
    if (!has_work(ctx) || !random_below(4)) return false;
    struct doca_task *task = ctx->submitted;
    for (uint32_t skips = random_below(REORDERING); skips; skips--)
        if (task->next && task->next->is_flushed) task = task->next;
    struct doca_dma_task_memcpy *copy = (struct doca_dma_task_memcpy *)task;
    size_t length = copy->from->data_length;
    bool is_cut = strikes(DMA_FAIL);
    if (append(copy->from, copy->to, is_cut ? length / 2 : length) && !is_cut) {
        copy->to->data_length += length;
        task_finish(task, DOCA_SUCCESS);
    } else {
        ctx->state = DOCA_CTX_STATE_STOPPING;
    }
    return true;
}

static void report(struct doca_task *task) {
    struct doca_dma_task_memcpy *copy = (struct doca_dma_task_memcpy *)task;
    struct doca_dma *dma = (struct doca_dma *)task->ctx;
    copy->from->tasks--;
    copy->to->tasks--;
    (task->status == DOCA_SUCCESS ? dma->on_done : dma->on_failed)(copy, task->data, dma->ctx.data);
}

doca_error_t doca_dma_create(struct doca_dev *dev, struct doca_dma **dma) {
    static const struct kind kind = {start, submit, step, has_work, NULL, report};
    if (!dev->info->is_dpu) return DOCA_ERROR_NOT_SUPPORTED;
    *dma = zeroed(sizeof **dma);
    ctx_init(&(*dma)->ctx, &kind, dev);
    return DOCA_SUCCESS;
}

doca_error_t doca_dma_destroy(struct doca_dma *dma) {
    return ctx_destroy(&dma->ctx);
}

struct doca_ctx *doca_dma_as_ctx(struct doca_dma *dma) {
    return &dma->ctx;
}

doca_error_t doca_dma_cap_get_max_num_tasks(struct doca_dma *dma, uint32_t *count) {
    (void)dma;
    *count = setting(DMA_TASKS);
    return DOCA_SUCCESS;
}

doca_error_t doca_dma_task_memcpy_set_conf(struct doca_dma *dma, on_copied on_done,
                                           on_copied on_failed, uint32_t pool) {
    IDLE(&dma->ctx);
    RULE(on_done && on_failed, "both callbacks are needed");
    RULE(pool && pool <= setting(DMA_TASKS), "the device has no pool of that size");
    dma->on_done = on_done;
    dma->on_failed = on_failed;
    dma->ctx.pool = pool;
    return DOCA_SUCCESS;
}

doca_error_t doca_dma_task_memcpy_alloc_init(struct doca_dma *dma, const struct doca_buf *from,
                                             struct doca_buf *to, union doca_data data,
                                             struct doca_dma_task_memcpy **out) {
    struct doca_dma_task_memcpy *copy = task_new(&dma->ctx, sizeof *copy);
    if (!copy) return DOCA_ERROR_NO_MEMORY;
    copy->task.data = data;
    copy->from = (struct doca_buf *)from;
    copy->to = to;
    *out = copy;
    return DOCA_SUCCESS;
}

struct doca_task *doca_dma_task_memcpy_as_task(struct doca_dma_task_memcpy *copy) {
    return &copy->task;
}
