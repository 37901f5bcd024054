// The calls of a Comch server and client.

#include "comch.h"

#define CHANNEL(side) ((struct channel *)(side))

static doca_error_t create(struct doca_dev *dev, struct doca_dev_rep *rep, const char *name,
                           void **out) {
    RULE(strlen(name) < NAME_SIZE, "the name is longer than the device allows");
    if (dev->info->is_dpu != (rep != NULL)) return DOCA_ERROR_NOT_SUPPORTED;
    struct channel *channel = *out = zeroed(sizeof *channel);
    ctx_init(&channel->ctx, &channel_kind, dev);
    strcpy(channel->name, name);
    channel->message_size = setting(MESSAGE);
    if ((channel->rep = rep)) rep->users++;
    return DOCA_SUCCESS;
}

static doca_error_t destroy(struct channel *channel) {
    if (channel->rep) channel->rep->users--;
    return ctx_destroy(&channel->ctx);
}

static doca_error_t set_message_size(struct channel *channel, uint32_t size) {
    IDLE(&channel->ctx);
    RULE(size && size <= setting(MESSAGE), "the device has no messages of that size");
    channel->message_size = size;
    return DOCA_SUCCESS;
}

static doca_error_t set_queue_size(struct channel *channel, uint32_t size) {
    IDLE(&channel->ctx);
    RULE(size && size <= RECV_QUEUE, "the device has no queue of that size");
    return DOCA_SUCCESS;
}

static doca_error_t set_receiver(struct channel *channel, on_message callback) {
    IDLE(&channel->ctx);
    channel->on_message = callback;
    return DOCA_SUCCESS;
}

static doca_error_t set_pool(struct channel *channel, on_sent on_done, on_sent on_failed,
                             uint32_t pool) {
    IDLE(&channel->ctx);
    RULE(on_done && on_failed, "both callbacks are needed");
    RULE(pool && pool <= setting(SEND_TASKS), "the device has no pool of that size");
    channel->on_done = on_done;
    channel->on_failed = on_failed;
    channel->ctx.pool = pool;
    return DOCA_SUCCESS;
}

static doca_error_t new_message(struct channel *channel, struct doca_comch_connection *to,
                                const void *bytes, uint32_t length,
                                struct doca_comch_task_send **out) {
    RULE(length && length <= channel->message_size, "the message is empty or too long");
    check_connection(channel, to);
    struct doca_comch_task_send *message = task_new(&channel->ctx, sizeof *message);
    if (!message) return DOCA_ERROR_NO_MEMORY;
    message->to = to;
    message->bytes = bytes;
    message->length = length;
    *out = message;
    return DOCA_SUCCESS;
}

#define BOTH_SIDES(side)                                                                           \
    doca_error_t side##_destroy(struct side *own) { return destroy(CHANNEL(own)); }                \
    struct doca_ctx *side##_as_ctx(struct side *own) { return &CHANNEL(own)->ctx; }                \
    doca_error_t side##_set_max_msg_size(struct side *own, uint32_t size) {                        \
        return set_message_size(CHANNEL(own), size);                                               \
    }                                                                                              \
    doca_error_t side##_set_recv_queue_size(struct side *own, uint32_t size) {                     \
        return set_queue_size(CHANNEL(own), size);                                                 \
    }                                                                                              \
    doca_error_t side##_event_msg_recv_register(struct side *own, on_message callback) {           \
        return set_receiver(CHANNEL(own), callback);                                               \
    }                                                                                              \
    doca_error_t side##_task_send_set_conf(struct side *own, on_sent on_done, on_sent on_failed,   \
                                           uint32_t pool) {                                        \
        return set_pool(CHANNEL(own), on_done, on_failed, pool);                                   \
    }                                                                                              \
    doca_error_t side##_task_send_alloc_init(struct side *own, struct doca_comch_connection *to,   \
                                             const void *bytes, uint32_t length,                   \
                                             struct doca_comch_task_send **out) {                  \
        return new_message(CHANNEL(own), to, bytes, length, out);                                  \
    }
BOTH_SIDES(doca_comch_server)
BOTH_SIDES(doca_comch_client)

doca_error_t doca_comch_server_create(struct doca_dev *dev, struct doca_dev_rep *rep,
                                      const char *name, struct doca_comch_server **server) {
    RULE(rep && rep->dev == dev, "a server needs a representor of its device");
    return create(dev, rep, name, (void **)server);
}

doca_error_t doca_comch_server_event_connection_status_changed_register(
    struct doca_comch_server *server, on_change on_connect, on_change on_disconnect) {
    IDLE(&CHANNEL(server)->ctx);
    RULE(on_connect && on_disconnect, "both callbacks are needed");
    CHANNEL(server)->on_connect = on_connect;
    CHANNEL(server)->on_disconnect = on_disconnect;
    return DOCA_SUCCESS;
}

doca_error_t doca_comch_server_disconnect(struct doca_comch_server *server,
                                          struct doca_comch_connection *connection) {
    check_connection(CHANNEL(server), connection);
    ALONE(CHANNEL(server)->ctx.pe);
    RULE(!CHANNEL(server)->ctx.pe->is_progressing, "the double cannot disconnect in a callback");
    if (strikes(DISCONNECT_AGAIN)) return DOCA_ERROR_AGAIN;
    hang_up(connection);
    return DOCA_SUCCESS;
}

struct doca_comch_server *doca_comch_server_get_server_ctx(const struct doca_comch_connection *of) {
    return of->channel->rep ? (struct doca_comch_server *)of->channel : NULL;
}

doca_error_t doca_comch_client_create(struct doca_dev *dev, const char *name,
                                      struct doca_comch_client **client) {
    return create(dev, NULL, name, (void **)client);
}

doca_error_t doca_comch_client_get_connection(const struct doca_comch_client *client,
                                              struct doca_comch_connection **connection) {
    RULE(CHANNEL(client)->ctx.state == DOCA_CTX_STATE_RUNNING, "the client is not running");
    *connection = CHANNEL(client)->connections;
    return DOCA_SUCCESS;
}

struct doca_comch_client *doca_comch_client_get_client_ctx(const struct doca_comch_connection *of) {
    return of->channel->rep ? NULL : (struct doca_comch_client *)of->channel;
}

struct doca_task *doca_comch_task_send_as_task(struct doca_comch_task_send *message) {
    return &message->task;
}
