// Carries Comch over abstract Unix SEQPACKET sockets. A message is read from the caller's memory
// only when it is reported as sent. It never notifies, since the guide says that Comch need not.

#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "comch.h"

static struct doca_comch_connection *add(struct channel *channel, int socket) {
    struct doca_comch_connection *added = zeroed(sizeof *added);
    *added = (struct doca_comch_connection){channel, channel->connections, socket, false};
    return channel->connections = added;
}

void check_connection(const struct channel *channel, const struct doca_comch_connection *wanted) {
    const struct doca_comch_connection *one = channel->connections;
    while (one && one != wanted) one = one->next;
    RULE(one, "the connection has ended");
}

void hang_up(struct doca_comch_connection *connection) {
    struct channel *channel = connection->channel;
    for (struct doca_task *task = channel->ctx.submitted; task; task = task->next) {
        struct doca_comch_task_send *message = (struct doca_comch_task_send *)task;
        if (message->to == connection) message->to = NULL;
    }
    struct doca_comch_connection **at = &channel->connections;
    while (*at != connection) at = &(*at)->next;
    *at = connection->next;
    // A forked child may have the socket too.
    shutdown(connection->socket, SHUT_RDWR);
    close(connection->socket);
    free(connection);
}

static doca_error_t start(struct doca_ctx *ctx) {
    struct channel *channel = (struct channel *)ctx;
    RULE(channel->on_message && (!channel->rep || channel->on_connect), "a callback is missing");
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "kvdock-doca-double/%s", channel->name);
    struct sockaddr *address = (struct sockaddr *)&name;
    int own = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (channel->rep ? bind(own, address, sizeof name) || listen(own, SOMAXCONN)
                     : connect(own, address, sizeof name)) {
        close(own);
        return channel->rep ? DOCA_ERROR_INITIALIZATION : DOCA_ERROR_CONNECTION_ABORTED;
    }
    if (!channel->rep) {
        add(channel, own);
        return DOCA_ERROR_IN_PROGRESS;
    }
    channel->listener = own;
    return DOCA_SUCCESS;
}

static void close_all(struct doca_ctx *ctx) {
    struct channel *channel = (struct channel *)ctx;
    while (channel->connections) hang_up(channel->connections);
    if (!channel->rep) return;
    close(channel->listener);
}

static doca_error_t submit(struct doca_task *task) {
    check_connection((struct channel *)task->ctx, ((struct doca_comch_task_send *)task)->to);
    return strikes(SEND_AGAIN) ? DOCA_ERROR_AGAIN : DOCA_SUCCESS;
}

static struct doca_comch_task_send *next_message(struct doca_ctx *ctx) {
    for (struct doca_task *task = ctx->submitted; task && task->is_flushed; task = task->next) {
        struct doca_comch_task_send *message = (struct doca_comch_task_send *)task;
        if (!message->to || !message->to->is_full) return message;
    }
    return NULL;
}

static bool send_one(struct channel *channel) {
    for (struct doca_comch_connection *one = channel->connections; one; one = one->next)
        one->is_full = false;
    for (struct doca_comch_task_send *message; (message = next_message(&channel->ctx));) {
        if (strikes(SEND_FAIL)) {
            channel->ctx.state = DOCA_CTX_STATE_STOPPING;
            return true;
        }
        bool is_lost = !message->to || strikes(SEND_LOSE);
        if (!is_lost && send(message->to->socket, message->bytes, message->length, MSG_NOSIGNAL) < 0) {
            if (errno == EAGAIN) {
                message->to->is_full = true;
                continue;
            }
            is_lost = true;
        }
        task_finish(&message->task, is_lost ? DOCA_ERROR_IO_FAILED : DOCA_SUCCESS);
        return true;
    }
    return false;
}

static bool accept_one(struct channel *channel) {
    int socket = accept4(channel->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0) return false;
    uint32_t count = 0;
    for (struct doca_comch_connection *one = channel->connections; one; one = one->next) count++;
    // The client is running once it has this byte.
    if ((setting(CLIENTS) && count >= setting(CLIENTS)) || send(socket, "", 1, MSG_NOSIGNAL) < 0)
        close(socket);
    else
        channel->on_connect(NULL, add(channel, socket), 1);
    return true;
}

static bool receive_one(struct doca_comch_connection *from) {
    struct channel *channel = from->channel;
    uint8_t bytes[channel->message_size];
    ssize_t length = recv(from->socket, bytes, sizeof bytes, MSG_TRUNC);
    // A reset is reported ahead of the messages that came before it.
    if (length < 0 && (errno == EAGAIN || errno == ECONNRESET)) return errno == ECONNRESET;
    if (length > 0 && length <= (ssize_t)sizeof bytes) {
        if (channel->ctx.state == DOCA_CTX_STATE_STARTING)
            channel->ctx.state = DOCA_CTX_STATE_RUNNING;
        else
            channel->on_message(NULL, bytes, length, from);
    } else if (channel->rep) {
        channel->on_disconnect(NULL, from, 1);
        hang_up(from);
    } else {
        channel->ctx.state = DOCA_CTX_STATE_STOPPING;
    }
    return true;
}

static bool step(struct doca_ctx *ctx) {
    struct channel *channel = (struct channel *)ctx;
    if (send_one(channel)) return true;
    bool has_moved = false;
    for (struct doca_comch_connection *one = channel->connections, *next; one; one = next) {
        next = one->next;
        has_moved |= receive_one(one);
    }
    return (channel->rep && accept_one(channel)) || has_moved;
}

static void report(struct doca_task *task) {
    struct channel *channel = (struct channel *)task->ctx;
    on_sent callback = task->status == DOCA_SUCCESS ? channel->on_done : channel->on_failed;
    callback((struct doca_comch_task_send *)task, task->data, channel->ctx.data);
}

const struct kind channel_kind = {start, submit, step, NULL, close_all, report};
