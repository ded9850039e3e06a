// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The last moment at which a dying process still has its memory: its size, files and stacks.

// HUP, INT, QUIT, TERM and XCPU. If one is handled, the stack at the exit no longer shows the work.
#define STOP_REQUESTS (SIGNAL_BIT(1) | SIGNAL_BIT(2) | SIGNAL_BIT(3) | SIGNAL_BIT(15) | SIGNAL_BIT(24))
// QUIT, ILL, TRAP, ABRT, BUS, FPE, SEGV, XCPU, XFSZ and SYS. Other fatal signals arrive as KILL.
#define DUMPING_SIGNALS \
	(FAULT_SIGNALS | SIGNAL_BIT(3) | SIGNAL_BIT(6) | SIGNAL_BIT(24) | SIGNAL_BIT(25) | SIGNAL_BIT(31))
#define MAX_STACKS 256
#define GROUP_IS_DUMPING 0x8

// Before Linux 5.17 a crash sets a flag of its own while it ends the other threads. That bit has
// since been free for other uses, so it counts only beside a status.
INLINE bool is_ending(struct signal_struct *group)
{
	u32 flags = READ(group, flags);

	return flags & GROUP_IS_EXITING || (flags & GROUP_IS_DUMPING && READ(group, group_exit_code));
}

INLINE void report_death(void *ctx, struct watch *watch, struct process_key *key, bool failed)
{
	struct task_struct *task = current_task();
	struct exit_event *event = LANE(exit_scratch, SPARE_LANE);

	if (!event)
		return;
	*event = (struct exit_event){ .header = new_header(DYING, key) };
	describe_memory(&event->memory, task);
	EMIT(ctx, event);
	if (failed)
		report_open_files(ctx, task, key, SPARE_LANE);
	if (watch->needs_description)
		report_arguments(ctx, task, key);
}

// Runs in each dying thread, also when another thread called exit. Before Linux 6.16 the exit
// tracepoint comes too late.
RAW_TRACEPOINT(signal_deliver)
{
	u32 number = ARGUMENT(0);
	struct task_struct *task = current_task();
	struct process_key key;

	if (!((STOP_REQUESTS | DUMPING_SIGNALS | SIGNAL_BIT(SIGNAL_KILL)) & SIGNAL_BIT(number)))
		return 0;

	struct watch *watch = find_watch(task, &key);

	if (!watch)
		return 0;

	struct signal_struct *group = READ(task, signal);
	struct task_struct *main = READ(task, group_leader);
	bool killed = number == SIGNAL_KILL;

	// exec ends the other threads the same way, and the process lives on.
	if (killed && !is_ending(group))
		return 0;
	if (!killed && (signal_handler_of(task, number) || !(DUMPING_SIGNALS & SIGNAL_BIT(number)))) {
		u64 now = bpf_ktime_get_ns();

		if (!(STOP_REQUESTS & SIGNAL_BIT(number)) || now - watch->request_stack_time < SECOND)
			return 0;
		watch->request_stack_time = now;
		report_stack(ctx, task, &key, number);
		return 0;
	}

	bool first = !watch->dying, failed = !killed || READ(group, group_exit_code);

	watch->dying = 1;
	if (failed && (task == main || watch->stacks_taken++ < MAX_STACKS))
		report_stack(ctx, task, &key, number);
	// The main thread may sleep in the kernel until its memory is reaped. A running one's is torn.
	if (failed && first && task != main && !is_on_a_cpu(main))
		report_stack(ctx, main, &key, 0);
	if (first)
		report_death(ctx, watch, &key, failed);
	return 0;
}

// Optional: the stack of a thread that calls _exit, before Linux 6.16.
FUNCTION_ENTRY(do_group_exit)
{
	struct process_key key;

	if (FUNCTION_ARGUMENT & 0xFF00 && find_watch(current_task(), &key))
		report_stack(ctx, current_task(), &key, 0);
	return 0;
}
