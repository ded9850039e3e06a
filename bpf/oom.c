// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// OOM kills. The killer sends SIGKILL and then calls mark_victim on the same CPU; only the pair
// proves a kill, since each also happens alone.

#define MAX_CGROUP_DEPTH 16
#define SYSRQ_ORDER -1

struct oom_decision {
	struct mem_cgroup *group;
	u32 constraint;
	u32 forced;
};

LRU_MAP(oom_decisions, u32, struct oom_decision, 64);
PER_CPU_SLOT(suspected_oom, struct oom_event);

// Optional: the only place that tells which limit was hit.
FUNCTION_ENTRY(oom_kill_process)
{
	struct oom_control *control = (struct oom_control *)FUNCTION_ARGUMENT;
	u32 thread = bpf_get_current_pid_tgid();
	struct oom_decision decision = {
		.group = READ(control, memcg),
		.constraint = constraint_of(control),
		.forced = READ(control, order) == SYSRQ_ORDER,
	};

	UPDATE(oom_decisions, &thread, &decision);
	return 0;
}

// The task's memory cgroup, or the ancestor of it, that is closest to its limit.
SUBPROGRAM(u64, fullest_cgroup, u64 task)
{
	struct mem_cgroup *group = memory_cgroup_of((struct task_struct *)task);
	s64 least_room = ~0ULL >> 1;
	u64 fullest = 0;

	BRANCHING_LOOP
	for (int depth = 0; depth < MAX_CGROUP_DEPTH; depth++) {
		STOP_UNLESS(group);

		s64 room = READ(group, memory.max) - READ(group, memory.usage.counter);

		if (room < least_room) {
			least_room = room;
			fullest = (u64)group;
		}
		group = (struct mem_cgroup *)READ(group, css.parent);
	}
	return fullest;
}

// Called for each SIGKILL from the kernel, before the victim can free anything.
INLINE void suspect_oom(struct task_struct *victim, struct process_key *key)
{
	struct oom_event *event = SLOT(suspected_oom);
	u32 thread = bpf_get_current_pid_tgid();
	struct oom_decision *decision = LOOKUP(oom_decisions, &thread);
	struct mem_cgroup *group;

	if (!event)
		return;
	event->header = new_header(OOM_KILLED, key);
	if (decision) {
		event->constraint = decision->constraint;
		event->forced = decision->forced;
		group = decision->group;
	} else {
		event->constraint = CONSTRAINT_UNKNOWN;
		event->forced = 0;
		group = (struct mem_cgroup *)fullest_cgroup((u64)current_task());
	}
	event->limit = READ(group, memory.max);
	event->usage = READ(group, memory.usage.counter);
	event->text.used = 0;
	event->limit_cgroup_end = append_cgroup(&event->text, READ(group, css.cgroup));
	group = memory_cgroup_of(victim);
	event->victim_cgroup_end = append_cgroup(&event->text, READ(group, css.cgroup));
}

// Its arguments changed in Linux 6.9 and in backports, so none is used.
RAW_TRACEPOINT(mark_victim)
{
	struct oom_event *event = SLOT(suspected_oom);

	if (!event || bpf_ktime_get_ns() - event->header.time > SECOND)
		return 0;
	EMIT_WITH_TEXT(ctx, event);
	event->header.time = 0;
	return 0;
}
