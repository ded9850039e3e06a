// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Which processes are watched. Every probe asks here first and returns at once for the rest.
#pragma once

#define INITIAL_PID_NAMESPACE 0xEFFFFFFC
#define MAX_NAMESPACE_DEPTH 8
#define SECOND 1000000000ULL
#define CLOCK_TICK (SECOND / 100)
#define TASK_IS_EXITING 0x4
#define TASK_IS_KERNEL_THREAD 0x200000
#define GROUP_IS_EXITING 0x4
#define REPORTS_PER_SECOND 16

GLOBAL_SLOT(settings, struct settings);
GLOBAL_SLOT(usage, struct usage);
// rankwatch/sources/bpf/map_sizes.py adds entries for each CPU to this and other maps.
HASH_MAP(watched, u32, struct watch, 8192);
// A process closes its files after its exit tracepoint, when it has already left `watched`.
LRU_MAP(departed, u32, u64, 1024);
// Ranks and their launchers.
LRU_MAP(priority, struct process_key, u32, 2048);
// Likely ranks, which user space may not have read of yet.
LRU_MAP(newcomers, struct process_key, u32, 2048);

INLINE struct task_struct *current_task(void)
{
	return (struct task_struct *)bpf_get_current_task();
}

INLINE u64 start_of(struct task_struct *task)
{
	return start_time_of(READ(task, group_leader)) / CLOCK_TICK;
}

// The pid as rankwatch sees it; 0 for a process outside its namespace.
SUBPROGRAM(u32, visible_pid, u64 address)
{
	struct task_struct *task = (struct task_struct *)address;
	struct settings *config = SLOT(settings);

	if (!config)
		return 0;
	if (config->pid_namespace == INITIAL_PID_NAMESPACE)
		return READ(task, tgid);

	struct task_struct *leader = READ(task, group_leader);
	struct pid *pid = READ(leader, thread_pid);
	u32 depth = READ(pid, level);

	BRANCHING_LOOP
	for (u32 level = 1; level <= MAX_NAMESPACE_DEPTH; level++) {
		STOP_UNLESS(level <= depth);

		struct upid *entry = pid_at_level(pid, level);
		struct pid_namespace *namespace = READ(entry, ns);

		if (READ(namespace, ns.inum) == config->pid_namespace)
			return READ(entry, nr);
	}
	return 0;
}

INLINE struct process_key key_of(struct task_struct *task)
{
	return (struct process_key){ .pid = visible_pid((u64)task), .start = start_of(task) };
}

INLINE struct watch *find_watch(struct task_struct *task, struct process_key *key)
{
	u32 pid = visible_pid((u64)task);
	struct watch *watch = LOOKUP(watched, &pid);

	// The start time differs when the pid was reused under a stale entry.
	if (!watch || watch->start != start_of(task))
		return NULL;
	*key = (struct process_key){ .pid = pid, .start = watch->start };
	return watch;
}

INLINE void count_loss(void)
{
	struct usage *used = SLOT(usage);

	if (used)
		__sync_fetch_and_add(&used->lost, 1);
}

INLINE void omit(u32 pid, const enum omission what)
{
	struct watch *watch = LOOKUP(watched, &pid);

	if (watch)
		watch->omitted |= what;
}

INLINE bool start_watching(struct process_key *key, bool follow_forks, u16 variables_size, u32 head)
{
	struct watch watch = {
		.start = key->start, .follow_forks = follow_forks, .variables_size = variables_size, .head = head
	};

	if (key->pid && UPDATE(watched, &key->pid, &watch)) {
		count_loss();
		return 0;
	}
	return key->pid;
}

// Counted for each signal number, so that a profiler's ticks cannot crowd out a SIGTERM.
INLINE bool within_budget(struct watch *watch, u32 number)
{
	u64 now = bpf_ktime_get_ns();
	u8 *reported = &watch->signals_reported[number & 31];

	if (now - watch->budget_time > SECOND) {
		watch->budget_time = now;
		__builtin_memset(watch->signals_reported, 0, sizeof(watch->signals_reported));
	}
	if (*reported >= REPORTS_PER_SECOND)
		return 0;
	*reported += 1;
	return 1;
}

INLINE struct header new_header(enum event_kind kind, struct process_key *subject)
{
	return (struct header){ .kind = kind, .time = bpf_ktime_get_ns(), .subject = *subject };
}

// A storm of other processes gets a quarter of the buffer, and newcomers and the ranks' stacks and
// files half. The rest is kept for what says that a known rank died, and by whom.
INLINE bool must_give_way(void *event, const bool is_detail)
{
	struct process_key *subject = &((struct header *)event)->subject;
	u64 backlog = BACKLOG;

	if (backlog <= BUFFER_SIZE / 4)
		return 0;
	if (backlog > BUFFER_SIZE / 2)
		return is_detail || !LOOKUP(priority, subject);
	if (LOOKUP(newcomers, subject))
		return 0;
	return !LOOKUP(priority, subject);
}

#define EMIT_UNLESS_CROWDED(ctx, event, size, is_detail)                         \
	do {                                                                     \
		if (must_give_way(event, is_detail) || OUTPUT(ctx, event, size)) \
			count_loss();                                            \
	} while (0)
#define SIZE_WITH_TEXT(event) (sizeof(*(event)) - sizeof((event)->text.bytes) + text_end(&(event)->text))
#define EMIT(ctx, event) EMIT_UNLESS_CROWDED(ctx, event, sizeof(*(event)), 0)
#define EMIT_WITH_TEXT(ctx, event) EMIT_UNLESS_CROWDED(ctx, event, SIZE_WITH_TEXT(event), 0)
#define EMIT_DETAIL(ctx, event, size) EMIT_UNLESS_CROWDED(ctx, event, size, 1)
