// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Headers can describe another kernel than the running one. The loader has this probe describe
// itself, and compares that with /proc before it believes any event.

GLOBAL_SLOT(checked, struct self_check);

RAW_TRACEPOINT(self_check)
{
	struct self_check *check = SLOT(checked);
	struct task_struct *task = current_task();
	struct mm_struct *mm = READ(task, mm);

	// Only the thread that asks, and only once.
	if (!check || check->start_stack || check->thread != own_id(task) ||
	    visible_pid((u64)task) != check->process.key.pid)
		return 0;
	describe_process(&check->process, task);
	check->start_stack = READ(mm, start_stack);
	check->file_limit = READ(limit_of(task, LIMIT_FILES), rlim_cur);
	append_path(&check->text, READ(mm, exe_file));
	return 0;
}
