// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Which end closed a watched process's TCP connection first. A rank that is shutting down does so
// before it exits, often before the peer that it takes down with it.

// Below this are web and storage servers, not ranks.
#define FIRST_UNPRIVILEGED_PORT 1024
#define ONE_SHUTDOWN (5 * SECOND)

enum { STATE_ESTABLISHED = 1, STATE_FIN_WAIT = 4, STATE_CLOSED = 7, STATE_CLOSE_WAIT = 8 };

struct connection_end {
	u16 own_port;
	u16 other_port;
	u32 addresses; // combined so that both ends get the same value
};

struct closing {
	struct process_key closer; // zero when it is not watched, as on another node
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

INLINE struct connection_end other_end_of(struct sock *socket)
{
	struct connection_end own = end_of(socket);

	return (struct connection_end){ own.other_port, own.own_port, own.addresses };
}

INLINE bool may_lead_to_a_rank(struct connection_end *other)
{
	return __builtin_bswap16(other->own_port) >= FIRST_UNPRIVILEGED_PORT;
}

// Runs when a packet arrives, so the socket's owner is not known until it closes its own end.
INLINE void note_closed_from_afar(struct sock *socket)
{
	struct connection_end other = other_end_of(socket);
	struct closing closing = { .time = bpf_ktime_get_ns() };

	if (may_lead_to_a_rank(&other) && !LOOKUP(closed_ends, &other))
		UPDATE(closed_ends, &other, &closing);
}

INLINE void note_closed_first(struct sock *socket)
{
	struct connection_end end = end_of(socket), other = other_end_of(socket);
	struct closing closing = { .time = bpf_ktime_get_ns() };

	if (!current_is_watched(&closing.closer))
		return;
	UPDATE(closed_ends, &end, &closing);

	struct watch *watch = LOOKUP(watched, &closing.closer.pid);

	if (watch && may_lead_to_a_rank(&other) && closing.time - watch->hung_up > ONE_SHUTDOWN)
		watch->hung_up = closing.time;
}

INLINE void note_closed_second(void *ctx, struct sock *socket)
{
	struct connection_end other = other_end_of(socket);
	struct closing *found = LOOKUP(closed_ends, &other);
	struct process_key key;

	if (!found)
		return;

	struct closing first = *found;

	DELETE(closed_ends, &other);
	if (!current_is_watched(&key) || first.closer.pid == key.pid)
		return;

	struct watch *watch = LOOKUP(watched, &key.pid);
	struct disconnect_event event = { new_header(DISCONNECTED, &key), first.closer };

	event.header.time = first.time;
	event.unprovoked = watch && first.time - watch->hung_up > ONE_SHUTDOWN;
	if (event.unprovoked || first.closer.pid)
		EMIT(ctx, &event);
}

GUARDED_TRACEPOINT(inet_sock_set_state)
{
	struct sock *socket = (struct sock *)ARGUMENT(0);
	u32 from = ARGUMENT(1), to = ARGUMENT(2);

	if ((from != STATE_ESTABLISHED && from != STATE_CLOSE_WAIT) || !has_turn(lane, AT_SOCKET))
		return 0;

	// An error means that a packet or a timer ended it, and the current task is a bystander.
	bool reset = READ(socket, sk_err);

	if (from == STATE_CLOSE_WAIT) {
		if (!reset)
			note_closed_second(ctx, socket);
	} else if (to == STATE_CLOSE_WAIT || reset) {
		note_closed_from_afar(socket);
	} else if (to == STATE_FIN_WAIT || to == STATE_CLOSED) {
		note_closed_first(socket);
	}
	return 0;
}

// A socket that was reset changes state no further when its owner closes it.
RAW_TRACEPOINT(tcp_destroy_sock)
{
	note_closed_second(ctx, (struct sock *)ARGUMENT(0));
	return 0;
}
