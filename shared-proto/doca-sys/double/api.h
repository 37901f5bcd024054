// The DOCA calls that kvdock makes. The constants' values are arbitrary on purpose, so that a
// driver that leans on a number fails here.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum doca_error {
    DOCA_SUCCESS,
    DOCA_ERROR_AGAIN = 700,
    DOCA_ERROR_CONNECTION_ABORTED,
    DOCA_ERROR_INITIALIZATION,
    DOCA_ERROR_INVALID_VALUE,
    DOCA_ERROR_IN_PROGRESS,
    DOCA_ERROR_IO_FAILED,
    DOCA_ERROR_NOT_SUPPORTED,
    DOCA_ERROR_NO_MEMORY,
} doca_error_t;

enum doca_ctx_states {
    DOCA_CTX_STATE_IDLE = 40,
    DOCA_CTX_STATE_RUNNING,
    DOCA_CTX_STATE_STARTING,
    DOCA_CTX_STATE_STOPPING,
};
enum doca_access_flag {
    DOCA_ACCESS_FLAG_LOCAL_READ_WRITE = 0x100,
    DOCA_ACCESS_FLAG_PCI_READ_WRITE = 0x200,
};
enum doca_task_submit_flag { DOCA_TASK_SUBMIT_FLAG_NONE = 0, DOCA_TASK_SUBMIT_FLAG_FLUSH = 0x400 };
enum doca_devinfo_rep_filter { DOCA_DEVINFO_REP_FILTER_NET = 50 };
enum doca_pe_event_mode { DOCA_PE_EVENT_MODE_PROGRESS_ALL = 60 };

#define DOCA_DEVINFO_PCI_ADDR_SIZE 13
#define DOCA_DEVINFO_REP_PCI_ADDR_SIZE 13

union doca_data {
    void *ptr;
};
typedef int doca_notification_handle_t;

struct doca_buf;
struct doca_buf_inventory;
struct doca_comch_client;
struct doca_comch_connection;
struct doca_comch_event_connection_status_changed;
struct doca_comch_event_msg_recv;
struct doca_comch_server;
struct doca_comch_task_send;
struct doca_ctx;
struct doca_dev;
struct doca_dev_rep;
struct doca_devinfo;
struct doca_devinfo_rep;
struct doca_dma;
struct doca_dma_task_memcpy;
struct doca_mmap;
struct doca_pe;
struct doca_task;

const char *doca_error_get_descr(doca_error_t);

// device.c
doca_error_t doca_devinfo_create_list(struct doca_devinfo ***, uint32_t *);
doca_error_t doca_devinfo_destroy_list(struct doca_devinfo **);
doca_error_t doca_devinfo_get_pci_addr_str(const struct doca_devinfo *, char *);
doca_error_t doca_dev_open(struct doca_devinfo *, struct doca_dev **);
doca_error_t doca_dev_close(struct doca_dev *);
struct doca_devinfo *doca_dev_as_devinfo(const struct doca_dev *);
doca_error_t doca_devinfo_rep_create_list(struct doca_dev *, int, struct doca_devinfo_rep ***,
                                          uint32_t *);
doca_error_t doca_devinfo_rep_destroy_list(struct doca_devinfo_rep **);
doca_error_t doca_devinfo_rep_get_pci_addr_str(const struct doca_devinfo_rep *, char *);
doca_error_t doca_dev_rep_open(struct doca_devinfo_rep *, struct doca_dev_rep **);
doca_error_t doca_dev_rep_close(struct doca_dev_rep *);
doca_error_t doca_comch_cap_client_is_supported(const struct doca_devinfo *);
doca_error_t doca_comch_cap_server_is_supported(const struct doca_devinfo *);
doca_error_t doca_comch_cap_get_max_clients(const struct doca_devinfo *, uint32_t *);
doca_error_t doca_comch_cap_get_max_msg_size(const struct doca_devinfo *, uint32_t *);
doca_error_t doca_comch_cap_get_max_name_len(const struct doca_devinfo *, uint32_t *);
doca_error_t doca_comch_cap_get_max_recv_queue_size(const struct doca_devinfo *, uint32_t *);
doca_error_t doca_comch_cap_get_max_send_tasks(const struct doca_devinfo *, uint32_t *);
doca_error_t doca_dma_cap_task_memcpy_is_supported(const struct doca_devinfo *);
doca_error_t doca_dma_cap_task_memcpy_get_max_buf_size(const struct doca_devinfo *, uint64_t *);
doca_error_t doca_mmap_cap_is_export_pci_supported(const struct doca_devinfo *, uint8_t *);
doca_error_t doca_mmap_cap_is_create_from_export_pci_supported(const struct doca_devinfo *,
                                                               uint8_t *);

// memory.c
doca_error_t doca_mmap_create(struct doca_mmap **);
doca_error_t doca_mmap_add_dev(struct doca_mmap *, struct doca_dev *);
doca_error_t doca_mmap_set_memrange(struct doca_mmap *, void *, size_t);
doca_error_t doca_mmap_set_permissions(struct doca_mmap *, uint32_t);
doca_error_t doca_mmap_start(struct doca_mmap *);
doca_error_t doca_mmap_export_pci(struct doca_mmap *, const struct doca_dev *, const void **,
                                  size_t *);
doca_error_t doca_mmap_create_from_export(const union doca_data *, const void *, size_t,
                                          struct doca_dev *, struct doca_mmap **);
doca_error_t doca_mmap_destroy(struct doca_mmap *);
doca_error_t doca_buf_inventory_create(size_t, struct doca_buf_inventory **);
doca_error_t doca_buf_inventory_start(struct doca_buf_inventory *);
doca_error_t doca_buf_inventory_destroy(struct doca_buf_inventory *);
doca_error_t doca_buf_inventory_buf_get_by_args(struct doca_buf_inventory *, struct doca_mmap *,
                                                void *, size_t, void *, size_t, struct doca_buf **);
doca_error_t doca_buf_get_data_len(const struct doca_buf *, size_t *);
doca_error_t doca_buf_dec_refcount(struct doca_buf *, uint16_t *);

// engine.c
doca_error_t doca_pe_create(struct doca_pe **);
doca_error_t doca_pe_destroy(struct doca_pe *);
doca_error_t doca_pe_connect_ctx(struct doca_pe *, struct doca_ctx *);
doca_error_t doca_pe_set_event_mode(struct doca_pe *, enum doca_pe_event_mode);
doca_error_t doca_pe_get_notification_handle(const struct doca_pe *, doca_notification_handle_t *);
doca_error_t doca_pe_request_notification(struct doca_pe *);
doca_error_t doca_pe_clear_notification(struct doca_pe *, doca_notification_handle_t);
uint8_t doca_pe_progress(struct doca_pe *);
doca_error_t doca_ctx_set_user_data(struct doca_ctx *, union doca_data);
doca_error_t doca_ctx_get_user_data(const struct doca_ctx *, union doca_data *);
doca_error_t doca_ctx_get_state(const struct doca_ctx *, enum doca_ctx_states *);
doca_error_t doca_ctx_start(struct doca_ctx *);
doca_error_t doca_ctx_stop(struct doca_ctx *);
void doca_ctx_flush_tasks(struct doca_ctx *);
doca_error_t doca_task_submit(struct doca_task *);
doca_error_t doca_task_submit_ex(struct doca_task *, uint32_t);
void doca_task_set_user_data(struct doca_task *, union doca_data);
doca_error_t doca_task_get_status(const struct doca_task *);
void doca_task_free(struct doca_task *);

// dma.c
typedef void (*on_copied)(struct doca_dma_task_memcpy *, union doca_data, union doca_data);
doca_error_t doca_dma_create(struct doca_dev *, struct doca_dma **);
doca_error_t doca_dma_destroy(struct doca_dma *);
struct doca_ctx *doca_dma_as_ctx(struct doca_dma *);
doca_error_t doca_dma_cap_get_max_num_tasks(struct doca_dma *, uint32_t *);
doca_error_t doca_dma_task_memcpy_set_conf(struct doca_dma *, on_copied, on_copied, uint32_t);
doca_error_t doca_dma_task_memcpy_alloc_init(struct doca_dma *, const struct doca_buf *,
                                             struct doca_buf *, union doca_data,
                                             struct doca_dma_task_memcpy **);
struct doca_task *doca_dma_task_memcpy_as_task(struct doca_dma_task_memcpy *);

// comch.c
typedef void (*on_sent)(struct doca_comch_task_send *, union doca_data, union doca_data);
typedef void (*on_message)(struct doca_comch_event_msg_recv *, uint8_t *, uint32_t,
                           struct doca_comch_connection *);
typedef void (*on_change)(struct doca_comch_event_connection_status_changed *,
                          struct doca_comch_connection *, uint8_t);
#define BOTH_SIDES(side)                                                                           \
    doca_error_t side##_destroy(struct side *);                                                    \
    struct doca_ctx *side##_as_ctx(struct side *);                                                 \
    doca_error_t side##_set_max_msg_size(struct side *, uint32_t);                                 \
    doca_error_t side##_set_recv_queue_size(struct side *, uint32_t);                              \
    doca_error_t side##_event_msg_recv_register(struct side *, on_message);                        \
    doca_error_t side##_task_send_set_conf(struct side *, on_sent, on_sent, uint32_t);             \
    doca_error_t side##_task_send_alloc_init(struct side *, struct doca_comch_connection *,        \
                                             const void *, uint32_t,                               \
                                             struct doca_comch_task_send **);
BOTH_SIDES(doca_comch_server)
BOTH_SIDES(doca_comch_client)
#undef BOTH_SIDES
doca_error_t doca_comch_server_create(struct doca_dev *, struct doca_dev_rep *, const char *,
                                      struct doca_comch_server **);
doca_error_t doca_comch_server_event_connection_status_changed_register(struct doca_comch_server *,
                                                                        on_change, on_change);
doca_error_t doca_comch_server_disconnect(struct doca_comch_server *,
                                          struct doca_comch_connection *);
struct doca_comch_server *doca_comch_server_get_server_ctx(const struct doca_comch_connection *);
doca_error_t doca_comch_client_create(struct doca_dev *, const char *, struct doca_comch_client **);
doca_error_t doca_comch_client_get_connection(const struct doca_comch_client *,
                                              struct doca_comch_connection **);
struct doca_comch_client *doca_comch_client_get_client_ctx(const struct doca_comch_connection *);
struct doca_task *doca_comch_task_send_as_task(struct doca_comch_task_send *);
