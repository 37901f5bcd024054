// What a Comch server and client are to the double: one type, in two roles.
#pragma once

#include "double.h"

struct doca_comch_connection {
    struct channel *channel;
    struct doca_comch_connection *next;
    int socket;
    bool is_full;
};

struct channel {
    struct doca_ctx ctx;
    // Null on a client.
    struct doca_dev_rep *rep;
    char name[NAME_SIZE];
    uint32_t message_size;
    on_sent on_done, on_failed;
    on_message on_message;
    on_change on_connect, on_disconnect;
    int listener;
    struct doca_comch_connection *connections;
};

struct doca_comch_task_send {
    struct doca_task task;
    // Null once the connection has ended.
    struct doca_comch_connection *to;
    const void *bytes;
    uint32_t length;
};

extern const struct kind channel_kind;
void check_connection(const struct channel *, const struct doca_comch_connection *);
void hang_up(struct doca_comch_connection *);
