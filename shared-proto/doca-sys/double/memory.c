// Memory maps and buffers. An export is reached with process_vm_readv and process_vm_writev.

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/uio.h>
#include <unistd.h>

#include "double.h"

// It is valid for as long as the process has the same bytes at `self`.
struct descriptor {
    uint64_t process, self, secret, start, length, window;
};

struct doca_mmap {
    struct doca_dev *dev;
    uintptr_t start;
    size_t length;
    uint32_t permissions;
    atomic_uint buffers;
    bool is_started, is_import;
    struct descriptor export;
};

struct doca_buf_inventory {
    struct guard guard;
    size_t size, taken;
    bool is_started;
};

#define UNSTARTED(map) RULE(!(map)->is_started, "a map is configured only before it starts")

static bool reach(uint64_t process, uintptr_t there, void *here, size_t length, bool is_write) {
    struct iovec local = {here, length}, remote = {(void *)there, length};
    return (is_write ? process_vm_writev : process_vm_readv)(process, &local, 1, &remote, 1, 0) ==
           (ssize_t)length;
}

static bool is_valid(const struct descriptor *export) {
    struct descriptor now;
    return reach(export->process, export->self, &now, sizeof now, false) &&
           !memcmp(&now, export, sizeof now);
}

doca_error_t doca_mmap_create(struct doca_mmap **map) {
    *map = zeroed(sizeof **map);
    (*map)->permissions = DOCA_ACCESS_FLAG_LOCAL_READ_WRITE;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_add_dev(struct doca_mmap *map, struct doca_dev *dev) {
    UNSTARTED(map);
    RULE(!map->dev, "the double takes one device for a map");
    map->dev = dev;
    dev->users++;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_set_memrange(struct doca_mmap *map, void *start, size_t length) {
    UNSTARTED(map);
    if (!start || !length) return DOCA_ERROR_INVALID_VALUE;
    map->start = (uintptr_t)start;
    map->length = length;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_set_permissions(struct doca_mmap *map, uint32_t permissions) {
    UNSTARTED(map);
    map->permissions = permissions;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_start(struct doca_mmap *map) {
    UNSTARTED(map);
    RULE(map->dev && map->length, "a map needs a device and a range");
    map->is_started = true;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_export_pci(struct doca_mmap *map, const struct doca_dev *dev,
                                  const void **bytes, size_t *length) {
    RULE(map->is_started && !map->is_import && map->dev == dev,
         "only a started local map of this device can be exported");
    RULE(map->permissions & DOCA_ACCESS_FLAG_PCI_READ_WRITE, "the map has no PCI permission");
    if (dev->info->is_dpu) return DOCA_ERROR_NOT_SUPPORTED;
    struct descriptor *export = &map->export;
    if (!export->self) {
        // Yama would let only an ancestor in.
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
        // Copies go through a second mapping, so that one that races with the export's end cannot
        // land in whatever has the range next. Private memory cannot have one.
        void *window = mremap((void *)map->start, 0, map->length, MREMAP_MAYMOVE);
        *export = (struct descriptor){getpid(), (uintptr_t)export, 0, map->start, map->length,
                                      window == MAP_FAILED ? map->start : (uintptr_t)window};
        RULE(getrandom(&export->secret, 8, 0) == 8, "there is no randomness");
    }
    *bytes = export;
    *length = sizeof *export;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_create_from_export(const union doca_data *data, const void *bytes,
                                          size_t length, struct doca_dev *dev,
                                          struct doca_mmap **map) {
    (void)data;
    struct descriptor export;
    if (!dev->info->is_dpu) return DOCA_ERROR_NOT_SUPPORTED;
    if (length != sizeof export || !is_valid(memcpy(&export, bytes, length)))
        return DOCA_ERROR_INVALID_VALUE;
    *map = zeroed(sizeof **map);
    **map = (struct doca_mmap){.dev = dev, .start = export.start, .length = export.length,
                               .is_started = true, .is_import = true, .export = export};
    dev->users++;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_destroy(struct doca_mmap *map) {
    RULE(!map->buffers, "the map still has buffers");
    if (!map->is_import && map->export.self && map->export.window != map->start)
        mmap((void *)(uintptr_t)map->export.window, map->length, PROT_NONE,
             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    explicit_bzero(&map->export, sizeof map->export);
    if (map->dev) map->dev->users--;
    free(map);
    return DOCA_SUCCESS;
}

doca_error_t doca_buf_inventory_create(size_t size, struct doca_buf_inventory **inventory) {
    *inventory = zeroed(sizeof **inventory);
    (*inventory)->size = size;
    return DOCA_SUCCESS;
}

doca_error_t doca_buf_inventory_start(struct doca_buf_inventory *inventory) {
    inventory->is_started = true;
    return DOCA_SUCCESS;
}

doca_error_t doca_buf_inventory_destroy(struct doca_buf_inventory *inventory) {
    RULE(!inventory->taken, "the inventory still has buffers out");
    free(inventory);
    return DOCA_SUCCESS;
}

static bool is_within(uintptr_t start, size_t length, uintptr_t outer, size_t outer_length) {
    return start >= outer && length <= outer_length && start - outer <= outer_length - length;
}

doca_error_t doca_buf_inventory_buf_get_by_args(struct doca_buf_inventory *inventory,
                                                struct doca_mmap *map, void *head, size_t length,
                                                void *data, size_t data_length,
                                                struct doca_buf **buf) {
    ALONE(inventory);
    uintptr_t start = (uintptr_t)head;
    RULE(inventory->is_started && map->is_started, "the inventory and the map must be started");
    RULE(is_within((uintptr_t)data, data_length, start, length), "the data is outside its buffer");
    if (!is_within(start, length, map->start, map->length)) return DOCA_ERROR_INVALID_VALUE;
    if (inventory->taken == inventory->size) return DOCA_ERROR_NO_MEMORY;
    inventory->taken++;
    map->buffers++;
    *buf = zeroed(sizeof **buf);
    **buf = (struct doca_buf){inventory, map, start + length, (uintptr_t)data, data_length, 0};
    return DOCA_SUCCESS;
}

doca_error_t doca_buf_get_data_len(const struct doca_buf *buf, size_t *length) {
    *length = buf->data_length;
    return DOCA_SUCCESS;
}

doca_error_t doca_buf_dec_refcount(struct doca_buf *buf, uint16_t *count) {
    ALONE(buf->inventory);
    RULE(!buf->tasks, "a task in flight has the buffer");
    buf->inventory->taken--;
    buf->mmap->buffers--;
    free(buf);
    if (count) *count = 0;
    return DOCA_SUCCESS;
}

void check_copy(const struct doca_dev *dev, const struct doca_buf *from,
                const struct doca_buf *to) {
    RULE(from->mmap->dev == dev && to->mmap->dev == dev, "a map is not on the context's device");
    RULE(!from->mmap->is_import || !to->mmap->is_import, "one side of a copy must be local");
    RULE(to->mmap->is_import || to->mmap->permissions & DOCA_ACCESS_FLAG_LOCAL_READ_WRITE,
         "the destination has no write permission");
    RULE(from->data_length, "the source has no data");
    RULE(from->data_length <= setting(COPY), "the copy is longer than the device allows");
    RULE(from->data_length <= to->end - to->data - to->data_length,
         "the destination has no room after its data");
}

bool append(const struct doca_buf *from, const struct doca_buf *to, size_t length) {
    if (!from->mmap->is_import && !to->mmap->is_import)
        return memcpy((void *)(to->data + to->data_length), (void *)from->data, length);
    bool is_write = to->mmap->is_import;
    const struct descriptor *export = &(is_write ? to : from)->mmap->export;
    uintptr_t tail = to->data + to->data_length;
    uintptr_t there = (is_write ? tail : from->data) - export->start + export->window;
    void *here = (void *)(is_write ? from->data : tail);
    return is_valid(export) && reach(export->process, there, here, length, is_write) &&
           is_valid(export);
}
