// One card, seen from both sides: the DPU's device, the host's function, and its representor.

#include "double.h"

struct doca_devinfo_rep {
    struct doca_dev *dev;
};

static struct doca_devinfo dpu = {"0000:03:00.0", true}, host = {"0000:3b:00.0", false};

static doca_error_t supported(bool is_so) {
    return is_so ? DOCA_SUCCESS : DOCA_ERROR_NOT_SUPPORTED;
}

doca_error_t doca_devinfo_create_list(struct doca_devinfo ***list, uint32_t *count) {
    setting(SEED); // Prints the notice.
    *list = zeroed(2 * sizeof **list);
    (*list)[0] = &dpu;
    (*list)[1] = &host;
    *count = 2;
    return DOCA_SUCCESS;
}

doca_error_t doca_devinfo_destroy_list(struct doca_devinfo **list) {
    free(list);
    return DOCA_SUCCESS;
}

doca_error_t doca_devinfo_get_pci_addr_str(const struct doca_devinfo *info, char *address) {
    strcpy(address, info->address);
    return DOCA_SUCCESS;
}

doca_error_t doca_dev_open(struct doca_devinfo *info, struct doca_dev **dev) {
    *dev = zeroed(sizeof **dev);
    (*dev)->info = info;
    return DOCA_SUCCESS;
}

doca_error_t doca_dev_close(struct doca_dev *dev) {
    RULE(!dev->users, "the device is in use");
    free(dev);
    return DOCA_SUCCESS;
}

struct doca_devinfo *doca_dev_as_devinfo(const struct doca_dev *dev) {
    return dev->info;
}

doca_error_t doca_devinfo_rep_create_list(struct doca_dev *dev, int filter,
                                          struct doca_devinfo_rep ***list, uint32_t *count) {
    RULE(filter == DOCA_DEVINFO_REP_FILTER_NET, "the filter is unknown");
    if (!dev->info->is_dpu) return DOCA_ERROR_NOT_SUPPORTED;
    *list = zeroed(sizeof **list);
    **list = zeroed(sizeof ***list);
    (**list)->dev = dev;
    *count = 1;
    return DOCA_SUCCESS;
}

doca_error_t doca_devinfo_rep_destroy_list(struct doca_devinfo_rep **list) {
    free(*list);
    free(list);
    return DOCA_SUCCESS;
}

doca_error_t doca_devinfo_rep_get_pci_addr_str(const struct doca_devinfo_rep *info, char *address) {
    (void)info;
    return doca_devinfo_get_pci_addr_str(&host, address);
}

doca_error_t doca_dev_rep_open(struct doca_devinfo_rep *info, struct doca_dev_rep **rep) {
    *rep = zeroed(sizeof **rep);
    (*rep)->dev = info->dev;
    info->dev->users++;
    return DOCA_SUCCESS;
}

doca_error_t doca_dev_rep_close(struct doca_dev_rep *rep) {
    RULE(!rep->users, "the representor is in use");
    rep->dev->users--;
    free(rep);
    return DOCA_SUCCESS;
}

doca_error_t doca_comch_cap_client_is_supported(const struct doca_devinfo *info) {
    return supported(!info->is_dpu);
}

doca_error_t doca_comch_cap_server_is_supported(const struct doca_devinfo *info) {
    return supported(info->is_dpu);
}

doca_error_t doca_dma_cap_task_memcpy_is_supported(const struct doca_devinfo *info) {
    return supported(info->is_dpu);
}

#define CAPABILITY(call, type, value)                                                              \
    doca_error_t call(const struct doca_devinfo *info, type *out) {                                \
        RULE(info, "there is no device");                                                          \
        *out = value;                                                                              \
        return DOCA_SUCCESS;                                                                       \
    }
CAPABILITY(doca_comch_cap_get_max_clients, uint32_t, setting(CLIENTS))
CAPABILITY(doca_comch_cap_get_max_msg_size, uint32_t, setting(MESSAGE))
CAPABILITY(doca_comch_cap_get_max_name_len, uint32_t, NAME_SIZE)
CAPABILITY(doca_comch_cap_get_max_recv_queue_size, uint32_t, RECV_QUEUE)
CAPABILITY(doca_comch_cap_get_max_send_tasks, uint32_t, setting(SEND_TASKS))
CAPABILITY(doca_dma_cap_task_memcpy_get_max_buf_size, uint64_t, setting(COPY))
CAPABILITY(doca_mmap_cap_is_export_pci_supported, uint8_t, !info->is_dpu)
CAPABILITY(doca_mmap_cap_is_create_from_export_pci_supported, uint8_t, info->is_dpu)
