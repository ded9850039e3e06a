// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Lists the memory of live processes. Unlike /proc, it takes no reference to an address space,
// which would keep an OOM victim's memory from being freed.

TASK_ITERATOR(memory_samples)
{
	struct task_struct *task = ITERATED_TASK;
	struct settings *config = SLOT(settings);

	if (!task || !config)
		return 0;

	struct task_struct *leader = READ(task, group_leader);
	struct mm_struct *mm = READ(task, mm);

	// Once the main thread has ended, each of the others speaks for the process.
	if (!mm || (task != leader && READ(leader, mm)))
		return 0;

	struct memory_sample sample = { key_of(task) };
	struct process_key key;

	describe_memory(&sample.memory, task);
	if (!find_watch(task, &key) && sample.memory.anon * config->page_size < LARGE_PROCESS)
		return 0;
	sample.locked = READ(mm, locked_vm);
	sample.pinned = READ(mm, pinned_vm.counter);
	// It may have let go of its memory meanwhile, which then belongs to something else.
	if (READ(task, mm) == mm)
		ITERATOR_WRITE(&sample);
	return 0;
}
