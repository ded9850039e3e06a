// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Fork and exec. A process becomes watched by descent, or at exec by its variables or
// by being Python.

#define MAX_VARIABLES LOOP_BOUND(4096, 512)
#define CHUNK_SIZE 1024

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
PER_CPU_LANES(scan_scratch, struct environment_scan);
PER_CPU_LANES(exec_scratch, struct exec_event);

GUARDED_TRACEPOINT(sched_process_fork)
{
	if (!has_turn(lane, AT_FORK))
		return 0;

	struct task_struct *child = (struct task_struct *)ARGUMENT(1);
	struct process_key parent;
	struct watch *watch = find_watch((struct task_struct *)ARGUMENT(0), &parent);

	if (!watch || !watch->follow_forks || READ(child, group_leader) != child)
		return 0;
	if (!has_room_for_child(watch)) {
		watch->omitted |= OMITTED_CHILDREN;
		return 0;
	}

	struct fork_event event = { .parent = parent };
	u32 head = watch->head ?: parent.pid;

	describe_process(&event.child, child);
	event.header = new_header(FORKED, &event.child.key);
	if (start_watching(&event.child.key, 1, watch->variables_size, head))
		count_descendant(head, 1);
	inherit_interpreter(&parent, &event.child.key);
	EMIT(ctx, &event);
	return 0;
}

// Zero at the end of the environment. Variables that are not listed never leave the kernel.
SUBPROGRAM(int, scan_next_variable, u32 lane)
{
	struct environment_scan *scan = LANE(scan_scratch, lane);
	struct exec_event *event = LANE(exec_scratch, lane);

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

SUBPROGRAM(int, scan_environment, u32 lane)
{
	struct environment_scan *scan = LANE(scan_scratch, lane);
	struct mm_struct *mm = READ(current_task(), mm);

	if (!scan)
		return 0;
	scan->cursor = READ(mm, env_start);
	scan->end = READ(mm, env_end);
	scan->inside_variable = scan->marks_rank = 0;
	scan->prefix_bits = 8 * VARIABLE_PREFIX_SIZE;
	LOOP_OF_CALLS
	for (int count = 0; count < MAX_VARIABLES; count++)
		if (!scan_next_variable(lane))
			break;
	return scan->marks_rank;
}

SUBPROGRAM(int, append_own_cgroup, u32 lane)
{
	struct exec_event *event = LANE(exec_scratch, lane);

	return event ? append_cgroup(&event->text, unit_cgroup_of(current_task())) : 0;
}

// The parent may be the launcher, and may die before user space has read the event.
INLINE void watch_new_rank(struct task_struct *task, struct process_key *key)
{
	struct task_struct *parent = READ(task, real_parent);
	struct process_key parent_key;

	*key = key_of(task);
	start_watching(key, 1, 0, 0);
	if (!find_watch(parent, &parent_key)) {
		parent_key = key_of(parent);
		start_watching(&parent_key, 0, 0, 0);
	}
}

INLINE bool runs_python(struct task_struct *task)
{
	struct mm_struct *mm = READ(task, mm);
	struct file *exe = READ(mm, exe_file);

	return (name_start(exe, 0) & 0xFFFFFFFFFFFF) == WORD('p', 'y', 't', 'h', 'o', 'n', 0, 0);
}

GUARDED_TRACEPOINT(sched_process_exec)
{
	if (!has_turn(lane, AT_EXEC))
		return 0;

	struct task_struct *task = current_task();
	struct settings *config = SLOT(settings);
	struct process_key key;
	struct watch *watch = find_watch(task, &key);

	if (!config || !(watch || (config->whole_node && visible_pid((u64)task))))
		return 0;

	struct exec_event *event = LANE(exec_scratch, lane);

	if (!event)
		return 0;
	event->text.used = 0;

	bool is_rank = scan_environment(lane);

	if (!watch && !is_rank && !runs_python(task))
		return 0;
	if (is_rank && !(watch && watch->follow_forks)) {
		watch_new_rank(task, &key);
	} else if (!watch) {
		key = key_of(task);
		start_watching(&key, 0, 0, 0);
	}
	DELETE(interpreters, &key.pid);
	forget_errors(&key);

	struct signal_struct *group = READ(task, signal);

	if ((watch = LOOKUP(watched, &key.pid))) {
		watch->peak_before_exec = READ(group, maxrss);
		// A launcher adds variables, while a rank's helpers only inherit them.
		if (is_rank && watch->variables_size != event->text.used) {
			UPDATE(newcomers, &key, &(u32){ 1 });
			count_descendant(watch->head, -1);
			watch->head = 0;
		}
		watch->variables_size = event->text.used;
	}

	event->header = new_header(EXECUTED, &key);
	event->variables_end = event->text.used;
	event->arguments_end = append_arguments(&event->text, task);
	append_own_cgroup(lane);
	describe_lineage(event->lineage, task);
	EMIT_WITH_TEXT(ctx, event);
	return 0;
}
