// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// System calls that failed because something ran out, with the limit and its use at that moment.

#define NO_DESCRIPTOR (~0U)

struct failure {
	u64 busy;
	struct failed_syscall_event event;
};

PER_CPU_SLOT(failure_scratch, struct failure);

INLINE void find_task_limit(struct failed_syscall_event *event, struct task_struct *task)
{
	struct pids_cgroup *group = pids_cgroup_of(task);

	// The root cgroup has no limit, and is the one without a parent.
	BRANCHING_LOOP
	for (int depth = 0; depth < MAX_CGROUP_DEPTH; depth++) {
		struct cgroup_subsys_state *state = (void *)group, *parent = READ(state, parent);

		if (!parent)
			break;
		event->limit = task_limit_of(group);
		event->used = tasks_in(group);
		if (event->used >= event->limit) {
			event->shortage = CGROUP_TASKS;
			event->place.inode = (u64)READ(state, cgroup);
			return;
		}
		group = (void *)parent;
	}
	event->limit = READ(limit_of(task, LIMIT_TASKS), rlim_cur);
	event->used = tasks_of_user(READ(task, real_cred));
	if (event->used >= event->limit || (!event->used && event->limit != ~0ULL))
		event->shortage = USER_TASKS;
}

// User space compares the number of mappings with its limit, which can change at any time.
INLINE void find_mapping_limit(struct failed_syscall_event *event, struct task_struct *task, u64 size)
{
	struct settings *config = SLOT(settings);
	struct mm_struct *mm = READ(task, mm);

	if (!config)
		return;
	event->limit = READ(limit_of(task, LIMIT_ADDRESS_SPACE), rlim_cur);
	event->used = READ(mm, total_vm) * config->page_size;
	if (event->used + size > event->limit)
		event->shortage = ADDRESS_SPACE;
	else
		event->used = READ(mm, map_count);
}

// `detail` is, for SPACE, the descriptor that was written to, and above it whether a quota was
// reached; for OPEN_FILES, whether the limit was the node's; for MAPPINGS, the size asked for.
INLINE void report_failed_syscall(void *ctx, const enum shortage shortage, u64 detail)
{
	struct task_struct *task = current_task();
	struct failure *scratch = SLOT(failure_scratch);
	struct process_key key;
	struct watch *watch = find_watch(task, &key);

	if (!watch || !scratch || !within_budget(watch, 0))
		return;
	// The probe of one call can be preempted by that of another.
	if (scratch->busy) {
		watch->omitted |= OMITTED_CALL;
		return;
	}
	scratch->busy = 1;

	struct failed_syscall_event *event = &scratch->event;

	event->header = new_header(REFUSED, &key);
	event->shortage = shortage;
	event->limit = event->used = event->place.known = event->text.used = 0;
	if (shortage == SPACE) {
		event->shortage += detail >> 32;
		describe_place(&event->place, &event->text, file_of(task, detail), 0);
	} else if (shortage == OPEN_FILES) {
		event->shortage += detail;
		event->limit = event->used = detail ? 0 : READ(limit_of(task, LIMIT_FILES), rlim_cur);
	} else if (shortage == NODE_TASKS) {
		find_task_limit(event, task);
		if (*(volatile u64 *)&event->shortage == CGROUP_TASKS)
			append_cgroup(&event->text, (struct cgroup *)*(volatile u64 *)&event->place.inode);
	} else {
		find_mapping_limit(event, task, detail);
	}
	EMIT_WITH_TEXT(ctx, event);
	scratch->busy = 0;
}
