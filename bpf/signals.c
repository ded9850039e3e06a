// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Signals to watched processes: who sent them, and the victim's memory at that moment.

#define SIGNAL_KILL 9
#define SIGNAL_CHILD 17
#define SIGNAL_CPU_LIMIT 24
#define SIGNAL_BIT(number) (1ULL << ((number) - 1))
// CHLD, CONT, TSTP, TTIN, TTOU, URG and WINCH never end a process. Nor does STOP, but it hangs a job.
#define HARMLESS_SIGNALS (0x7BULL << 16 | SIGNAL_BIT(28))
#define SIGNAL_STOP 19
// ILL, TRAP, BUS, FPE and SEGV.
#define FAULT_SIGNALS \
	(SIGNAL_BIT(4) | SIGNAL_BIT(5) | SIGNAL_BIT(7) | SIGNAL_BIT(8) | SIGNAL_BIT(11))
#define USER_STACK 0x100
#define BRIEF_ARGUMENTS 256

// Before Linux 4.20 the OOM killer used the third, which means the same here as the second.
enum { INFO_NONE, INFO_PRIVILEGED, INFO_FORCED };
enum { CODE_USER = 0, CODE_QUEUE = -1, CODE_TKILL = -6, CODE_KERNEL = 0x80 };
enum { RESULT_DELIVERED = 0, RESULT_INFO_LOST = 4 };

PER_CPU_SLOT(signal_scratch, struct signal_event);

INLINE bool is_handled(struct task_struct *task, u32 number)
{
	// A blocked signal is on its way to sigwait or a signalfd.
	u64 blocked = READ(task, blocked.sig[0]) | READ(task, real_blocked.sig[0]);

	return number != SIGNAL_KILL &&
	       (signal_handler_of(task, number) || blocked & SIGNAL_BIT(number));
}

// The current task is the sender only for some origins; for the rest it is a bystander.
INLINE enum signal_origin origin_with_info(u32 number, s32 code)
{
	if (code == CODE_USER || code == CODE_QUEUE || code == CODE_TKILL)
		return FROM_PROCESS;
	return code > 0 && FAULT_SIGNALS & SIGNAL_BIT(number) ? FROM_FAULT : FROM_KERNEL;
}

// On recent kernels (7.3, not 6.12) a plain kill(2) comes without a siginfo too. It addresses the
// whole process, where cgroup.kill, SIGPIPE and SIGXFSZ address one thread.
INLINE enum signal_origin origin_without_info(u32 number, struct task_struct *target, bool to_process)
{
	u32 flags = READ(current_task(), flags);

	if (flags & TASK_IS_EXITING && READ(target, pdeath_signal) == number)
		return FROM_PARENT_DEATH;
	if (flags & (TASK_IS_EXITING | TASK_IS_KERNEL_THREAD))
		return FROM_KERNEL;
	if (to_process)
		return FROM_PROCESS;
	return number == SIGNAL_KILL ? FROM_CGROUP_KILL : FROM_KERNEL;
}

INLINE enum signal_origin privileged_origin(u32 number, struct task_struct *target)
{
	struct task_struct *task = current_task();

	// On RHEL 8 a fault without an address, such as a general protection fault, has no siginfo.
	if (FAULT_SIGNALS & SIGNAL_BIT(number) && target == task)
		return FROM_FAULT;

	// A namespace's init kills the rest of it as it exits.
	bool init_exits = READ(task, flags) & TASK_IS_EXITING && own_id(READ(task, group_leader)) == 1;

	return number == SIGNAL_KILL && init_exits ? FROM_NAMESPACE_END : FROM_KERNEL;
}

// Set on a session's leader at a hangup.
INLINE bool has_lost_terminal(struct task_struct *task)
{
	struct signal_struct *group = READ(task, signal);

	return READ(group, tty_old_pgrp);
}

SUBPROGRAM(int, describe_mapping, u64 address, u32 of_code)
{
	struct signal_event *event = SLOT(signal_scratch);
	struct settings *config = SLOT(settings);
	struct vm_area_struct *area = (void *)nearest_mapping((u64)READ(current_task(), mm), address);
	u64 start = READ(area, vm_start);

	if (!event || !config)
		return 0;

	bool inside = start <= address && address < READ(area, vm_end);

	describe_place(of_code ? &event->code_place : &event->data_place, &event->text,
		       inside ? READ(area, vm_file) : NULL,
		       address - start + READ(area, vm_pgoff) * config->page_size);
	return 0;
}

// Only the faulting thread's own registers say where it was.
INLINE void describe_fault(void *ctx, struct signal_event *event, struct task_struct *target)
{
	event->instruction = 0;
	event->access = faulting_access((u64)target);
	event->address = without_tag(event->address);
	if (target == current_task())
		bpf_get_stack(ctx, &event->instruction, sizeof(event->instruction), USER_STACK);
	describe_mapping(event->instruction, 1);
	describe_mapping(event->instruction ? event->address : 0, 0);
}

INLINE void describe_cpu_limit(struct signal_event *event, struct task_struct *target)
{
	struct signal_struct *group = READ(target, signal);
	struct rlimit *limit = limit_of(target, LIMIT_CPU);

	event->cpu_limit = event->number == SIGNAL_CPU_LIMIT ? READ(limit, rlim_cur) : READ(limit, rlim_max);
	event->cpu_time = READ(group, cputimer.cputime_atomic.utime.counter) +
			  READ(group, cputimer.cputime_atomic.stime.counter);
}

// Any OOM victim can be asked about, although it was no part of a job.
INLINE void notice_victim(void *ctx, struct task_struct *victim)
{
	struct settings *config = SLOT(settings);
	struct fork_event event = {};
	struct watch *watch = find_watch(victim, &event.parent);

	if (!config || !(watch || config->whole_node))
		return;
	describe_process(&event.child, victim);
	event.header = new_header(NOTICED, &event.child.key);
	if (!watch)
		start_watching(&event.child.key, 0, 0, 0);
	if (!(watch = LOOKUP(watched, &event.child.key.pid)))
		return;
	watch->needs_description = 1;
	EMIT(ctx, &event);
}

SUBPROGRAM(int, describe_sender, void)
{
	struct signal_event *event = SLOT(signal_scratch);
	struct task_struct *sender = current_task();
	struct mm_struct *mm = READ(sender, mm);

	if (!event)
		return 0;
	describe_lineage(event->sender, sender);
	event->sender_hung_up = has_lost_terminal(sender) || has_lost_terminal(READ(sender, real_parent));
	event->arguments_end = append_arguments(&event->text, sender);
	// `kill` with a thousand pids would fill the buffer with copies of them.
	if (event->arguments_end > BRIEF_ARGUMENTS && BACKLOG > BUFFER_SIZE / 16)
		event->text.used = event->arguments_end = BRIEF_ARGUMENTS;
	event->exe_end = append_path(&event->text, READ(mm, exe_file));
	event->cgroup_end = append_cgroup(&event->text, unit_cgroup_of(sender));
	return 0;
}

RAW_TRACEPOINT(signal_generate)
{
	u32 number = ARGUMENT(0), result = ARGUMENT(4);
	u64 info = ARGUMENT(1) == INFO_FORCED ? INFO_PRIVILEGED : ARGUMENT(1);
	struct task_struct *target = (struct task_struct *)ARGUMENT(2);
	struct process_key key;

	if (number == SIGNAL_CHILD)
		report_skipped_exit(ctx);
	if (HARMLESS_SIGNALS & SIGNAL_BIT(number))
		return 0;
	if (result != RESULT_DELIVERED && result != RESULT_INFO_LOST)
		return 0;

	bool may_be_oom = number == SIGNAL_KILL && info == INFO_PRIVILEGED &&
			  privileged_origin(number, target) == FROM_KERNEL;

	if (may_be_oom)
		notice_victim(ctx, target);

	struct watch *watch = find_watch(target, &key);

	if (!watch)
		return 0;

	bool handled = number == SIGNAL_STOP || is_handled(target, number);
	struct signal_event *event = SLOT(signal_scratch);

	if (!event || (handled && !within_budget(watch, number)))
		return 0;

	event->header = new_header(SIGNALLED, &key);
	event->number = number;
	event->handled = handled;
	event->thread = READ(target, pid);
	event->code = READ((struct kernel_siginfo *)info, si_code);
	event->address = (u64)READ((struct kernel_siginfo *)info, _sifields._sigfault._addr);
	if (info == INFO_PRIVILEGED) {
		event->code = CODE_KERNEL;
		event->origin = privileged_origin(number, target);
	} else if (info == INFO_NONE) {
		event->origin = origin_without_info(number, target, (u32)ARGUMENT(3));
	} else {
		event->origin = origin_with_info(number, event->code);
	}
	event->text.used = 0;
	describe_memory(&event->memory, target);
	bpf_probe_read_kernel_str(event->thread_name, NAME_SIZE, &target->comm);
	if (event->origin <= FROM_NAMESPACE_END)
		describe_sender();
	else if (event->origin == FROM_FAULT)
		describe_fault(ctx, event, target);
	else
		describe_cpu_limit(event, target);
	EMIT_WITH_TEXT(ctx, event);

	if (may_be_oom)
		suspect_oom(target, &key);
	return 0;
}
