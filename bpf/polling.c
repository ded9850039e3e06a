// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The file that a sleeping rank keeps asking about, as one does that waits for a lock file.
// Attached only for a moment, and only when a job has fallen silent.

// stat, lstat, access and open.
#define NAMES_A_PATH (CALL(4, NOT_ON_ARM64) || CALL(6, NOT_ON_ARM64) || CALL(21, NOT_ON_ARM64) || CALL(2, NOT_ON_ARM64))
// newfstatat, statx, faccessat, faccessat2 and openat.
#define NAMES_A_FOLDER_AND_PATH (CALL(262, 79) || CALL(332, 291) || CALL(269, 48) || CALL(439, 439) || CALL(257, 56))

HASH_MAP(polled_paths, u32, struct polled_path, 256);

RAW_TRACEPOINT(sys_enter)
{
	u64 registers = ARGUMENT(0), number = ARGUMENT(1);

	if (!NAMES_A_PATH && !NAMES_A_FOLDER_AND_PATH)
		return 0;

	struct task_struct *task = current_task();
	u32 pid = visible_pid((u64)task);
	struct polled_path *polled = LOOKUP(polled_paths, &pid);

	if (!polled || READ(task, group_leader) != task)
		return 0;

	u64 path = NAMES_A_PATH ? ARGUMENT_1(registers) : ARGUMENT_2(registers);

	// fstat passes an empty one.
	if (!(u8)user_word(path))
		return 0;

	long size = bpf_probe_read_user_str(polled->path, PATH_SIZE, (void *)path);

	polled->repeats = size == polled->size ? polled->repeats + 1 : 0;
	polled->size = size;
	return 0;
}
