// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The end of a watched process, and its status.

#define TASK_IS_SIGNALLED 0x400
#define CORE_WAS_DUMPED 0x80

// Not on the stack, most of whose 512 bytes the walk of a Python stack needs.
PER_CPU_LANES(exit_scratch, struct exit_event);

INLINE void report_exit(void *ctx, struct watch *watch, struct process_key *key, const enum lane lane)
{
	struct task_struct *task = current_task();
	struct signal_struct *group = READ(task, signal);
	u64 peak_before_exec = watch->peak_before_exec;
	u32 head = watch->head, omitted = watch->omitted;
	bool files_reported = watch->dying;

	if (READ(group, live.counter))
		return;
	UPDATE(departed, &key->pid, &key->start);
	// Two threads can both find none left; only one of them deletes the entry.
	if (DELETE(watched, &key->pid))
		return;
	count_descendant(head, -1);

	struct exit_event *event = LANE(exit_scratch, lane);
	struct task_struct *leader = READ(task, group_leader);

	if (!event)
		return;
	*event = (struct exit_event){ .header = new_header(EXITED, key), .omitted = omitted };
	if (READ(group, flags) & GROUP_IS_EXITING)
		event->status = READ(group, group_exit_code);
	else
		event->status = READ(leader, exit_code);
	DELETE(interpreters, &key->pid);
	// By the time that its parent is told, it has neither files nor a folder.
	if (lane == USUAL_LANE && event->status && !files_reported)
		report_open_files(ctx, task, key, lane);
	if (lane == USUAL_LANE && event->status & CORE_WAS_DUMPED)
		report_working_folder(ctx, task, key);
	event->core_limit = READ(limit_of(task, LIMIT_CORE), rlim_cur);
	event->file_limit = READ(limit_of(task, LIMIT_FILES), rlim_cur);
	describe_memory(&event->memory, task);
	// maxrss outlives the memory map, but also counts the launcher's image before the exec.
	if (READ(group, maxrss) > peak_before_exec)
		event->memory.peak = READ(group, maxrss);
	EMIT(ctx, event);
}

RAW_TRACEPOINT(sched_process_exit)
{
	struct task_struct *task = current_task();
	struct process_key key;
	struct watch *watch = find_watch(task, &key);

	if (!watch)
		return 0;
	// Since Linux 6.16 its memory is still there, so a thread that called _exit has a stack.
	if (READ(task, exit_code) && !(READ(task, flags) & TASK_IS_SIGNALLED) && READ(task, mm))
		report_stack(ctx, task, &key, 0);
	report_exit(ctx, watch, &key, USUAL_LANE);
	return 0;
}

// Exits come in bursts, which could hold up a backup probe too. The SIGCHLD that follows is
// never skipped.
INLINE void report_skipped_exit(void *ctx)
{
	struct task_struct *task = current_task();
	struct process_key key;
	struct watch *watch = READ(task, flags) & TASK_IS_EXITING ? find_watch(task, &key) : NULL;

	if (watch)
		report_exit(ctx, watch, &key, SPARE_LANE);
}
