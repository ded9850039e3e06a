// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Signals to watched processes: who sent them, and the victim's memory at that moment.

#define SIGNAL_KILL 9
#define SIGNAL_BIT(number) (1ULL << ((number) - 1))
// CHLD, CONT, STOP, TSTP, TTIN, TTOU, URG and WINCH never end a process.
#define HARMLESS_SIGNALS (0x7FULL << 16 | SIGNAL_BIT(28))
// ILL, TRAP, BUS, FPE and SEGV.
#define FAULT_SIGNALS \
	(SIGNAL_BIT(4) | SIGNAL_BIT(5) | SIGNAL_BIT(7) | SIGNAL_BIT(8) | SIGNAL_BIT(11))
#define GROUP_IS_EXITING 0x4
#define HANDLED_SIGNALS_PER_SECOND 16

enum { INFO_NONE, INFO_PRIVILEGED };
enum { CODE_USER = 0, CODE_QUEUE = -1, CODE_TKILL = -6 };
enum { RESULT_DELIVERED = 0, RESULT_INFO_LOST = 4 };

PER_CPU_SLOT(signal_scratch, struct signal_event);

INLINE bool is_handled(struct task_struct *task, u32 number)
{
	// A blocked signal is on its way to sigwait or a signalfd.
	u64 blocked = READ(task, blocked.sig[0]) | READ(task, real_blocked.sig[0]);

	return number != SIGNAL_KILL &&
	       (signal_handler_of(task, number) || blocked & SIGNAL_BIT(number));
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
	if (*reported >= HANDLED_SIGNALS_PER_SECOND)
		return 0;
	*reported += 1;
	return 1;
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

SUBPROGRAM int describe_sender(void)
{
	struct signal_event *event = SLOT(signal_scratch);
	struct task_struct *sender = current_task();
	struct css_set *cgroups = READ(sender, cgroups);
	struct mm_struct *mm = READ(sender, mm);

	if (!event)
		return 0;
	describe_lineage(event->sender, sender);
	event->arguments_end = append_arguments(&event->text, sender);
	event->exe_end = append_path(&event->text, READ(mm, exe_file));
	event->cgroup_end = append_cgroup(&event->text, READ(cgroups, dfl_cgrp));
	return 0;
}

RAW_TRACEPOINT(signal_generate)
{
	u32 number = ARGUMENT(0), result = ARGUMENT(4);
	u64 info = ARGUMENT(1);
	struct task_struct *target = (struct task_struct *)ARGUMENT(2);
	struct process_key key;

	if (HARMLESS_SIGNALS & SIGNAL_BIT(number))
		return 0;
	if (result != RESULT_DELIVERED && result != RESULT_INFO_LOST)
		return 0;

	struct watch *watch = find_watch(target, &key);

	if (!watch)
		return 0;

	bool handled = is_handled(target, number);
	struct signal_event *event = SLOT(signal_scratch);

	if (!event || (handled && !within_budget(watch, number)))
		return 0;

	event->header = new_header(SIGNALLED, &key);
	event->number = number;
	event->handled = handled;
	event->thread = READ(target, pid);
	event->code = READ((struct kernel_siginfo *)info, si_code);
	event->address = (u64)READ((struct kernel_siginfo *)info, _sifields._sigfault._addr);
	if (info == INFO_PRIVILEGED)
		event->origin = FROM_KERNEL;
	else if (info == INFO_NONE)
		event->origin = origin_without_info(number, target, (u32)ARGUMENT(3));
	else
		event->origin = origin_with_info(number, event->code);
	event->text.used = 0;
	describe_memory(&event->memory, target);
	if (event->origin <= FROM_PARENT_DEATH)
		describe_sender();
	EMIT_WITH_TEXT(ctx, event);

	if (number == SIGNAL_KILL && info == INFO_PRIVILEGED)
		suspect_oom(target, &key);
	return 0;
}

// Runs in each dying thread while its memory is still mapped, also when another thread called
// exit. Before Linux 6.16 the exit tracepoint comes too late for that.
RAW_TRACEPOINT(signal_deliver)
{
	if (ARGUMENT(0) != SIGNAL_KILL)
		return 0;

	struct task_struct *task = current_task();
	struct process_key key;
	struct watch *watch = find_watch(task, &key);

	if (!watch || watch->dying)
		return 0;

	struct signal_struct *group = READ(task, signal);

	// exec ends the other threads the same way, and the process lives on.
	if (!(READ(group, flags) & GROUP_IS_EXITING))
		return 0;
	watch->dying = 1;

	struct exit_event event = { .header = new_header(DYING, &key) };

	describe_memory(&event.memory, task);
	EMIT(ctx, &event);
	if (READ(group, group_exit_code))
		report_open_files(ctx, task, &key);
	return 0;
}
