// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Fork, exec and exit. A process becomes watched by descent, or at exec by its variables or
// by being Python.

#define MAX_VARIABLES LOOP_BOUND(4096, 512)
#define CHUNK_SIZE 1024
#define TASK_IS_SIGNALLED 0x400
#define CORE_WAS_DUMPED 0x80

struct environment_scan {
	u64 cursor;
	u64 end;
	u32 inside_variable;
	u32 marks_rank;
	// These two are read as a struct variable_prefix.
	u32 prefix_bits;
	char chunk[CHUNK_SIZE];
};

// "NAME=" of each variable to keep; the value is 1 if having it makes a process a rank.
PREFIX_MAP(kept_variables, struct variable_prefix, u32, 128);
PER_CPU_SLOT(scan_scratch, struct environment_scan);
PER_CPU_SLOT(exec_scratch, struct exec_event);

RAW_TRACEPOINT(sched_process_fork)
{
	struct task_struct *child = (struct task_struct *)ARGUMENT(1);
	struct process_key parent;
	struct watch *watch = find_watch((struct task_struct *)ARGUMENT(0), &parent);

	if (!watch || !watch->follow_forks || READ(child, group_leader) != child)
		return 0;

	struct fork_event event = { .parent = parent };

	describe_process(&event.child, child);
	event.header = new_header(FORKED, &event.child.key);
	start_watching(&event.child.key, 1);
	inherit_interpreter(&parent, &event.child.key);
	EMIT(ctx, &event);
	return 0;
}

// Zero at the end of the environment. Variables that are not listed never leave the kernel.
SUBPROGRAM(int, scan_next_variable, void)
{
	struct environment_scan *scan = SLOT(scan_scratch);
	struct exec_event *event = SLOT(exec_scratch);

	if (!scan || !event || scan->cursor >= scan->end)
		return 0;

	long length = bpf_probe_read_user_str(scan->chunk, CHUNK_SIZE, (void *)scan->cursor);
	bool continued = scan->inside_variable;

	if (length <= 0)
		return 0;
	scan->inside_variable = length == CHUNK_SIZE;
	scan->cursor += length - scan->inside_variable;

	u32 *marks_rank = continued ? NULL : LOOKUP(kept_variables, &scan->prefix_bits);

	if (marks_rank) {
		scan->marks_rank |= *marks_rank;
		append_string(&event->text, scan->chunk);
	}
	return 1;
}

SUBPROGRAM(int, scan_environment, void)
{
	struct environment_scan *scan = SLOT(scan_scratch);
	struct mm_struct *mm = READ(current_task(), mm);

	if (!scan)
		return 0;
	scan->cursor = READ(mm, env_start);
	scan->end = READ(mm, env_end);
	scan->inside_variable = scan->marks_rank = 0;
	scan->prefix_bits = 8 * VARIABLE_PREFIX_SIZE;
	LOOP_OF_CALLS
	for (int count = 0; count < MAX_VARIABLES; count++)
		if (!scan_next_variable())
			break;
	return scan->marks_rank;
}

// The parent may be the launcher, and may die before user space has read the event.
INLINE void watch_new_rank(struct task_struct *task, struct process_key *key)
{
	struct task_struct *parent = READ(task, real_parent);
	struct process_key parent_key;

	*key = key_of(task);
	start_watching(key, 1);
	if (!find_watch(parent, &parent_key)) {
		parent_key = key_of(parent);
		start_watching(&parent_key, 0);
	}
}

INLINE bool runs_python(struct task_struct *task)
{
	struct mm_struct *mm = READ(task, mm);
	struct file *exe = READ(mm, exe_file);

	return (name_start(exe, 0) & 0xFFFFFFFFFFFF) == WORD('p', 'y', 't', 'h', 'o', 'n', 0, 0);
}

RAW_TRACEPOINT(sched_process_exec)
{
	struct task_struct *task = current_task();
	struct settings *config = SLOT(settings);
	struct process_key key;
	struct watch *watch = find_watch(task, &key);

	if (!config || !(watch || (config->whole_node && visible_pid((u64)task))))
		return 0;

	struct exec_event *event = SLOT(exec_scratch);

	if (!event)
		return 0;
	event->text.used = 0;

	bool is_rank = scan_environment();

	if (!watch && !is_rank && !runs_python(task))
		return 0;
	if (is_rank && !(watch && watch->follow_forks)) {
		watch_new_rank(task, &key);
	} else if (!watch) {
		key = key_of(task);
		start_watching(&key, 0);
	}
	DELETE(interpreters, &key.pid);
	forget_errors(&key);

	struct signal_struct *group = READ(task, signal);

	if ((watch = LOOKUP(watched, &key.pid)))
		watch->peak_before_exec = READ(group, maxrss);

	event->header = new_header(EXECUTED, &key);
	event->variables_end = event->text.used;
	event->arguments_end = append_arguments(&event->text, task);
	describe_lineage(event->lineage, task);
	EMIT_WITH_TEXT(ctx, event);
	return 0;
}

RAW_TRACEPOINT(sched_process_exit)
{
	struct task_struct *task = current_task();
	struct process_key key;
	struct watch *watch = find_watch(task, &key);

	if (!watch)
		return 0;

	struct signal_struct *group = READ(task, signal);
	u64 peak_before_exec = watch->peak_before_exec;

	// Since Linux 6.16 its memory is still there, so a thread that called _exit has a stack.
	if (READ(task, exit_code) && !(READ(task, flags) & TASK_IS_SIGNALLED) && READ(task, mm))
		report_stack(ctx, task, &key, 0);
	if (READ(group, live.counter))
		return 0;

	bool files_reported = watch->dying;

	UPDATE(departed, &key.pid, &key.start);
	// Two threads can both find none left; only one of them deletes the entry.
	if (DELETE(watched, &key.pid))
		return 0;

	struct exit_event *event = SLOT(exit_scratch);
	struct task_struct *leader = READ(task, group_leader);

	if (!event)
		return 0;
	*event = (struct exit_event){ .header = new_header(EXITED, &key) };
	if (READ(group, flags) & GROUP_IS_EXITING)
		event->status = READ(group, group_exit_code);
	else
		event->status = READ(leader, exit_code);
	DELETE(interpreters, &key.pid);
	if (event->status && !files_reported)
		report_open_files(ctx, task, &key);
	if (event->status & CORE_WAS_DUMPED)
		report_working_folder(ctx, task, &key);
	event->core_limit = READ(limit_of(task, LIMIT_CORE), rlim_cur);
	event->file_limit = READ(limit_of(task, LIMIT_FILES), rlim_cur);
	describe_memory(&event->memory, task);
	// maxrss outlives the memory map, but also counts the launcher's image before the exec.
	if (READ(group, maxrss) > peak_before_exec)
		event->memory.peak = READ(group, maxrss);
	EMIT(ctx, event);
	return 0;
}
