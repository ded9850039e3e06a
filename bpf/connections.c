// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Which of two watched processes closed the TCP connection between them first. A rank that is
// shutting down does so before it exits, often before the peer that it takes down with it.

enum { STATE_ESTABLISHED = 1, STATE_FIN_WAIT = 4, STATE_CLOSED = 7, STATE_CLOSE_WAIT = 8 };

struct connection_end {
	u16 own_port;
	u16 other_port;
	u32 addresses; // combined so that both ends get the same value
};

struct closing {
	struct process_key closer;
	u64 time;
};

LRU_MAP(closed_ends, struct connection_end, struct closing, 4096);

INLINE bool current_is_watched(struct process_key *key)
{
	struct task_struct *task = current_task();

	if (find_watch(task, key))
		return 1;
	if (!(READ(task, flags) & TASK_IS_EXITING))
		return 0;
	*key = key_of(task);

	u64 *start = LOOKUP(departed, &key->pid);

	return start && *start == key->start;
}

INLINE struct connection_end end_of(struct sock *socket)
{
	return (struct connection_end){
		.own_port = READ((struct inet_sock *)socket, inet_sport),
		.other_port = READ(socket, __sk_common.skc_dport),
		.addresses = READ(socket, __sk_common.skc_daddr) ^
			     READ(socket, __sk_common.skc_rcv_saddr),
	};
}

INLINE void report_if_peer_closed_first(void *ctx, struct sock *socket, struct process_key *key)
{
	struct connection_end own = end_of(socket);
	struct connection_end other = { own.other_port, own.own_port, own.addresses };
	struct closing *first = LOOKUP(closed_ends, &other);

	if (!first || first->closer.pid == key->pid)
		return;

	struct disconnect_event event = { new_header(DISCONNECTED, key), first->closer };

	event.header.time = first->time;
	DELETE(closed_ends, &other);
	EMIT(ctx, &event);
}

RAW_TRACEPOINT(inet_sock_set_state)
{
	struct sock *socket = (struct sock *)ARGUMENT(0);
	u32 from = ARGUMENT(1), to = ARGUMENT(2);
	bool closes_first = from == STATE_ESTABLISHED && (to == STATE_FIN_WAIT || to == STATE_CLOSED);
	struct process_key key;

	// An error means that a packet or a timer ended it, and the current task is a bystander.
	if (!(closes_first || from == STATE_CLOSE_WAIT) || READ(socket, sk_err))
		return 0;
	if (!current_is_watched(&key))
		return 0;
	if (closes_first) {
		struct connection_end end = end_of(socket);
		struct closing closing = { key, bpf_ktime_get_ns() };

		UPDATE(closed_ends, &end, &closing);
	} else {
		report_if_peer_closed_first(ctx, socket, &key);
	}
	return 0;
}

// A socket that was reset changes state no further when its owner closes it.
RAW_TRACEPOINT(tcp_destroy_sock)
{
	struct process_key key;

	if (current_is_watched(&key))
		report_if_peer_closed_first(ctx, (struct sock *)ARGUMENT(0), &key);
	return 0;
}
