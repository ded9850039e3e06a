// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Heartbeats: each rank's calls into NCCL and gloo, counted in a map with no event per call.
// One program serves every function, and user space says what is at each address.

// The log2 of each ncclDataType_t's size, one hex digit each, from the right.
#define NCCL_TYPE_SIZES 0x001321332200ULL
#define NCCL_TYPES 12
// How much of its allowance a rank can save up for a burst of calls.
#define LONGEST_BURST (60 * SECOND)
#define ID_WORDS 4
#define WATCHDOG WORD('p', 't', '_', 'n', 'c', 'c', 'l', '_')
#define AUTOGRAD WORD('p', 't', '_', 'a', 'u', 't', 'o', 'g')

HASH_MAP(call_sites, u32, struct call_sites, MAX_BEATING);
HASH_MAP(heartbeats, u32, struct heartbeat, MAX_BEATING);
LRU_MAP(formed, struct item_key, struct formed, 4096);
LRU_MAP(works, struct item_key, struct work, 1024);

// Counted from 1, as in a call site.
struct arguments {
	u64 values[8];
};

INLINE void read_arguments(struct arguments *arguments, void *ctx)
{
	arguments->values[0] = 0;
	arguments->values[1] = ARGUMENT_1(ctx);
	arguments->values[2] = ARGUMENT_2(ctx);
	arguments->values[3] = ARGUMENT_3(ctx);
	arguments->values[4] = ARGUMENT_4(ctx);
	arguments->values[5] = ARGUMENT_5(ctx);
	arguments->values[6] = ARGUMENT_6(ctx);
	arguments->values[7] = IS_X86 ? user_word(STACK_POINTER(ctx) + 8) : ARM64_ARGUMENT_7(ctx);
}

// Through a helper, since the verifier allows no variable index into the stack before Linux 5.12.
INLINE u64 argument(struct arguments *arguments, u8 position)
{
	u64 value = 0;

	bpf_probe_read_kernel(&value, sizeof(value), arguments->values + (position & 7));
	return value;
}

INLINE u64 mix(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9E3779B97F4A7C15ULL;
	return hash ^ hash >> 32;
}

SUBPROGRAM(u32, site_at, u32 pid, u64 address)
{
	struct call_sites *sites = LOOKUP(call_sites, &pid);

	for (u32 index = 0; sites && index < MAX_CALL_SITES; index++)
		if (sites->sites[index].address == address)
			return index;
	return MAX_CALL_SITES;
}

// By its address or, with `by_work`, by that of its latest piece of work.
SUBPROGRAM(u32, find_communicator, u32 pid, u64 address, u32 by_work)
{
	struct heartbeat *beat = LOOKUP(heartbeats, &pid);

	for (u32 index = 0; beat && index < MAX_COMMUNICATORS; index++) {
		struct communicator *each = &beat->communicators[index];

		if (each->in_use && (by_work ? each->work : each->address) == address)
			return index;
	}
	return MAX_COMMUNICATORS;
}

INLINE struct item_key item_of(u32 pid, u64 item)
{
	return (struct item_key){ .process = { .pid = pid, .start = start_of(current_task()) }, .item = item };
}

// Replaces the one that has been silent for longest.
SUBPROGRAM(u32, add_communicator, u32 pid, u64 address)
{
	struct heartbeat *beat = LOOKUP(heartbeats, &pid);
	u32 known = find_communicator(pid, address, 0);

	if (!beat)
		return MAX_COMMUNICATORS;

	// In memory, so that the verifier does not follow every way through the loop.
	beat->oldest = 0;
	BRANCHING_LOOP
	for (u32 index = 1; index < MAX_COMMUNICATORS; index++) {
		u32 oldest = *(volatile u32 *)&beat->oldest & (MAX_COMMUNICATORS - 1);

		if (beat->communicators[index].time < beat->communicators[oldest].time)
			beat->oldest = index;
	}

	u64 index = known < MAX_COMMUNICATORS ? known : beat->oldest;

	OPAQUE(index);
	index &= MAX_COMMUNICATORS - 1;

	struct communicator *entry = &beat->communicators[index];
	struct item_key key = item_of(pid, entry->address);
	struct formed *kept = LOOKUP(formed, &key);

	if (kept && entry->in_use && kept->identity == entry->identity)
		kept->count = entry->count;
	*entry = (struct communicator){ .address = address, .in_use = 1 };
	entry->time = bpf_ktime_get_ns();
	key.item = address;
	kept = LOOKUP(formed, &key);
	if (kept) {
		entry->identity = kept->identity;
		entry->count = kept->count;
		entry->rank = kept->rank;
		entry->size = kept->size;
	}
	return index;
}

// Masked as well as compared, since a compiler may work out the address before it compares.
INLINE struct communicator *communicator_at(struct heartbeat *beat, u64 index)
{
	u64 masked = index & (MAX_COMMUNICATORS - 1);

	OPAQUE(masked);

	struct communicator *found = index < MAX_COMMUNICATORS ? &beat->communicators[masked] : NULL;

	OPAQUE(found);
	return found;
}

// NCCL stores a new communicator where its caller asked. Looking there at the next call spares a
// return probe, which would rewrite the job's stack.
SUBPROGRAM(int, name_new_communicator, u32 pid)
{
	struct heartbeat *beat = LOOKUP(heartbeats, &pid);

	if (!beat || !beat->forming.result)
		return 0;

	u64 address = user_word(beat->forming.result);

	if (address + 1 <= 1 || address == beat->forming.before)
		return 0;
	beat->forming.result = 0;

	struct item_key key = item_of(pid, address);
	struct formed made = { .identity = beat->forming.identity, .rank = beat->forming.rank, .size = beat->forming.size };

	UPDATE(formed, &key, &made);
	add_communicator(pid, address);
	return 0;
}

// The same in every rank of the communicator: from its unique id, or from how it was split off.
INLINE void note_forming(void *ctx, u32 pid, struct heartbeat *beat, u8 kind, struct arguments *given)
{
	u64 *values = given->values;
	struct forming forming = { .result = values[kind == NCCL_SPLIT ? 4 : 1] };

	if (kind == NCCL_SPLIT) {
		struct item_key key = item_of(pid, values[1]);
		struct formed *parent = LOOKUP(formed, &key);

		if (parent && parent->identity)
			forming.identity = mix(mix(parent->identity, ++parent->splits), (u32)values[2]);
	} else {
		// x86-64 passes the id by value on the stack, and the next argument takes its register.
		u64 id = kind == NCCL_INIT_SCALABLE ? values[5] : IS_X86 ? STACK_POINTER(ctx) + 8 : values[3];

		forming.size = values[2];
		forming.rank = kind == NCCL_INIT_SCALABLE || IS_X86 ? values[3] : values[4];
		forming.identity = 1;
		for (int word = 0; word < ID_WORDS; word++)
			forming.identity = mix(forming.identity, user_word(id + 8 * word));
	}
	forming.before = user_word(forming.result);
	beat->forming = forming;
}

// With a `number` of 0 it is counted here.
SUBPROGRAM(u32, note_call, u32 pid, u64 address, u64 op, u64 size, u64 number)
{
	struct heartbeat *beat = LOOKUP(heartbeats, &pid);
	u32 index = find_communicator(pid, address, 0);

	if (index >= MAX_COMMUNICATORS)
		index = add_communicator(pid, address);

	struct communicator *used = beat ? communicator_at(beat, index) : NULL;

	if (!used)
		return MAX_COMMUNICATORS;

	bool is_transfer = op == OP_SEND || op == OP_RECV;

	if (is_transfer)
		__sync_fetch_and_add(&used->transfers, 1);
	else if (number)
		used->count = number;
	else
		__sync_fetch_and_add(&used->count, 1);
	number = used->count;
	used->last = (op & 0xFF) << 56 | (number & 0xFF) << 48 | (size < UNKNOWN_SIZE ? size : UNKNOWN_SIZE);
	if (!is_transfer)
		used->recent[number % RECENT_CALLS] = used->last;
	used->time = bpf_ktime_get_ns();
	return index;
}

INLINE void note_nccl_call(u32 pid, struct heartbeat *beat, struct call_site *site, struct arguments *given)
{
	u64 elements = argument(given, site->data), size = UNKNOWN_SIZE;
	u32 type = argument(given, site->data + 1);

	if (type < NCCL_TYPES && elements < UNKNOWN_SIZE)
		size = elements << (NCCL_TYPE_SIZES >> 4 * type & 15);
	// PyTorch's barrier is an all-reduce of one element.
	if ((site->op == OP_ALL_REDUCE && elements > 1) || site->op == OP_REDUCE_SCATTER)
		beat->reductions++;
	note_call(pid, argument(given, site->communicator), site->op, size, 0);
}

// Its arguments from `data` on are the output tensors, the operation and its number in the group.
INLINE void note_gloo_work(u32 pid, struct heartbeat *beat, struct call_site *site, struct arguments *given)
{
	u64 context = site->communicator ? user_word(argument(given, site->communicator)) : 0;
	u64 outputs = argument(given, site->data), first = user_word(outputs);
	u64 size = first == user_word(outputs + 8) ? UNKNOWN_SIZE : size_of_first_tensor(first);
	u8 op = argument(given, site->data + 1);
	u64 number = context ? argument(given, site->data + 2) : 0;
	struct communicator *used = communicator_at(beat, note_call(pid, context, op, size, number));

	if (op == OP_ALL_REDUCE)
		beat->reductions++;
	if (!used)
		return;

	// A gloo::Context begins with its rank and size, in some releases after a table of methods.
	u64 place = context ? user_word(context) : 0;

	if (context && (u32)place >= place >> 32)
		place = user_word(context + 8);
	used->rank = place;
	used->size = place >> 32;
	used->is_gloo = 1;
	used->work = given->values[1];
}

INLINE u64 start_of_thread_name(void)
{
	u64 name = 0;

	bpf_probe_read_kernel(&name, sizeof(name), &current_task()->comm);
	return name;
}

INLINE struct item_key slot_of_thread(u32 pid, u64 slot)
{
	return item_of(pid, (u64)(u32)bpf_get_current_pid_tgid() << 8 | slot);
}

// PyTorch asks about a work's communicator just before it checks that work.
SUBPROGRAM(int, note_poll, u32 pid, u64 address)
{
	struct heartbeat *beat = LOOKUP(heartbeats, &pid);
	struct item_key key = slot_of_thread(pid, LAST_POLLED);
	struct work poll = { .communicator = address, .seen = bpf_ktime_get_ns() };
	struct communicator *polled = beat ? communicator_at(beat, find_communicator(pid, address, 0)) : NULL;

	UPDATE(works, &key, &poll);
	// The watchdog asks only about communicators with unfinished work.
	if (polled && start_of_thread_name() == WATCHDOG)
		polled->polled = poll.seen;
	return 0;
}

// Keeps the lowest-numbered work that the thread checks. Sends and receives are numbered apart.
// The work was queued at the time that is `queued_before` bytes before its number.
SUBPROGRAM(int, note_work, u32 pid, u64 address, u32 number_at, u32 op_at, u32 queued_before)
{
	u64 thread = bpf_get_current_pid_tgid(), number = address + number_at;
	struct item_key key = slot_of_thread(pid, LAST_POLLED);
	struct work *known = LOOKUP(works, &key);
	struct work work = {
		.communicator = known ? known->communicator : 0,
		.number = user_word(number),
		.elements = op_at ? user_word(number + 16) : 0,
		.queued = user_word(number - queued_before),
		.seen = bpf_ktime_get_ns(),
		.op = op_at ? (u8)user_word(address + op_at) : OP_UNKNOWN,
		.by_main_thread = (u32)thread == thread >> 32,
	};
	bool is_batch = work.op == OP_COALESCED && (u8)user_word(number + 8) == 1;

	key = slot_of_thread(pid, work.op == OP_SEND || work.op == OP_RECV || is_batch ? OLDEST_TRANSFER : OLDEST_COLLECTIVE);
	known = LOOKUP(works, &key);
	if (!known || work.number <= known->number)
		UPDATE(works, &key, &work);
	return 0;
}

// Each hit moves `paid_until` ahead. When that passes the present, user space takes probes off.
INLINE void charge(void *ctx, struct process_key *key, struct call_sites *sites, struct heartbeat *beat)
{
	u64 now = bpf_ktime_get_ns();

	if (beat->paid_until + LONGEST_BURST < now)
		beat->paid_until = now - LONGEST_BURST;
	beat->paid_until += sites->time_per_hit;
	if (beat->paid_until > now && now - beat->alarmed > SECOND) {
		struct header event = new_header(BEATING_FAST, key);

		beat->alarmed = now;
		EMIT(ctx, &event);
	}
}

INLINE int note_hit(void *ctx)
{
	struct process_key key = key_of(current_task());
	u32 pid = key.pid;
	struct call_sites *sites = LOOKUP(call_sites, &pid);
	struct heartbeat *beat = LOOKUP(heartbeats, &pid);
	u64 index = site_at(pid, INSTRUCTION_POINTER(ctx));
	struct arguments given;

	OPAQUE(index);
	if (!sites || !beat || sites->start != key.start || index >= MAX_CALL_SITES)
		return 0;

	struct call_site *site = &sites->sites[index];
	u8 kind = site->kind;

	read_arguments(&given, ctx);
	beat->hits[index]++;
	name_new_communicator(pid);
	if (kind == NCCL_POLL)
		return note_poll(pid, given.values[1]);
	if (kind == NCCL_WORK)
		return note_work(pid, given.values[1], site->number_at, site->op_at, site->data);
	charge(ctx, &key, sites, beat);
	// Autograd's threads call too, and gloo's finish the work, but the script runs in another.
	if (kind != NCCL_ABORT && kind != GLOO_FINISHED && kind != GLOO_FAILED &&
	    start_of_thread_name() != AUTOGRAD)
		beat->caller = own_id(current_task());

	if (kind == NCCL_CALL) {
		note_nccl_call(pid, beat, site, &given);
	} else if (kind == GLOO_WORK) {
		note_gloo_work(pid, beat, site, &given);
	} else if (kind == GLOO_TRANSFER) {
		// On x86-64 the first register holds where the result goes.
		u64 group = IS_X86 ? given.values[2] : given.values[1];
		u64 size = size_of_first_tensor(IS_X86 ? given.values[3] : given.values[2]);
		struct communicator *used = communicator_at(beat, note_call(pid, group, site->op, size, 0));

		if (used)
			used->is_gloo = 1;
	} else if (kind == GLOO_FINISHED) {
		struct communicator *done = communicator_at(beat, find_communicator(pid, given.values[1], 1));

		if (done)
			done->work = 0;
	} else if (kind == GLOO_FAILED || kind == NCCL_ABORT) {
		struct header event = new_header(COLLECTIVE_FAILED, &key);

		// Some releases also abort a communicator that they are done with.
		if (kind == NCCL_ABORT && start_of_thread_name() != WATCHDOG)
			return 0;
		if (kind == NCCL_ABORT && event.time - beat->failed > SECOND)
			beat->aborted = event.time;
		if (event.time - beat->failed > SECOND)
			EMIT(ctx, &event);
		beat->failed = event.time;
	} else {
		note_forming(ctx, pid, beat, kind, &given);
	}
	return 0;
}

USER_FUNCTION_ENTRY(collective)
{
	return note_hit(ctx);
}

// A program is loaded either for single probes or for batches of them.
USER_FUNCTION_ENTRY(collective_in_batch)
{
	return note_hit(ctx);
}
