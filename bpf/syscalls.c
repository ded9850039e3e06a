// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Runs at the end of every system call on the node, so it is attached only while a job runs, and
// leaves as early as it can.

#define CALL(x86, arm64) (number == (IS_X86 ? (x86) : (arm64)))
#define NOT_ON_ARM64 (~1ULL)
#define IS_WRITE CALL(1, 64)
#define IS_WRITEV CALL(20, 66)
#define IS_MMAP CALL(9, 222)
#define IS_MPROTECT CALL(10, 226)
// clone, clone3, fork and vfork.
#define STARTS_A_TASK (CALL(56, 220) || CALL(435, 435) || CALL(57, NOT_ON_ARM64) || CALL(58, NOT_ON_ARM64))
// Also pwrite64, pwritev, pwritev2, sendfile, fsync, fdatasync, ftruncate and fallocate.
#define FILLS_A_FILE                                                                             \
	(IS_WRITE || IS_WRITEV || CALL(18, 68) || CALL(296, 70) || CALL(328, 287) || CALL(40, 71) || \
	 CALL(74, 82) || CALL(75, 83) || CALL(77, 46) || CALL(285, 47))
// openat, mkdir, mkdirat and close; on NFS the last is where a write fails.
#define MAKES_A_FILE (CALL(257, 56) || CALL(83, NOT_ON_ARM64) || CALL(258, 34) || CALL(3, 57))
#define EXECUTABLE 0x4

enum { TRY_AGAIN = 11, NO_MEMORY = 12, TABLE_FULL = 23, TOO_MANY_FILES = 24, NO_SPACE = 28, OVER_QUOTA = 122 };

INLINE void note_failure(void *ctx, u64 registers, u64 error, const enum lane lane)
{
	if (error != TRY_AGAIN && error != NO_MEMORY && error != TABLE_FULL && error != TOO_MANY_FILES &&
	    error != NO_SPACE && error != OVER_QUOTA)
		return;

	u64 number = SYSCALL_NUMBER(registers);
	volatile u64 shortage, detail = NO_DESCRIPTOR;

	if (error == TRY_AGAIN) {
		if (!STARTS_A_TASK)
			return;
		shortage = NODE_TASKS;
	} else if (error == NO_MEMORY) {
		if (!IS_MMAP && !IS_MPROTECT)
			return;
		shortage = MAPPINGS;
		detail = ARGUMENT_2(registers);
	} else if (error == NO_SPACE || error == OVER_QUOTA) {
		if (FILLS_A_FILE)
			detail = SYSCALL_ARGUMENT_1(registers);
		else if (!MAKES_A_FILE)
			return;
		shortage = error == NO_SPACE ? SPACE : QUOTA;
	} else {
		shortage = error == TABLE_FULL ? NODE_FILES : OPEN_FILES;
	}
	if (has_turn(lane, AT_CALL))
		report_failed_syscall(ctx, shortage, detail, lane);
}

// The moment to look for an embedded Python, and to put probes on PyTorch and NCCL, well before
// they can form a process group.
INLINE void note_library(void *ctx, u32 descriptor)
{
	struct process_key key;

	if (!find_watch(current_task(), &key))
		return;

	struct file *file = file_of(current_task(), descriptor);
	bool is_python = name_start(file, 2) == WORD('b', 'p', 'y', 't', 'h', 'o', 'n', '3');
	bool is_libtorch = name_start(file, 0) == WORD('l', 'i', 'b', 't', 'o', 'r', 'c', 'h');
	bool is_torch = is_libtorch && name_start(file, 7) == WORD('h', '_', 'c', 'p', 'u', '.', 's', 'o');
	bool is_nccl = name_start(file, 0) << 8 == WORD(0, 'l', 'i', 'b', 'n', 'c', 'c', 'l') ||
		       (is_libtorch && name_start(file, 8) == WORD('_', 'c', 'u', 'd', 'a', '.', 's', 'o'));
	struct header event = new_header(is_torch ? TORCH_MAPPED : is_nccl ? NCCL_MAPPED : PYTHON_MAPPED, &key);

	if (is_python || is_torch || is_nccl)
		EMIT(ctx, &event);
}

GUARDED_TRACEPOINT(sys_exit)
{
	u64 registers = ARGUMENT(0);
	s64 result = ARGUMENT(1);

	if (result <= 0) {
		note_failure(ctx, registers, -result, lane);
		return 0;
	}

	u64 number = SYSCALL_NUMBER(registers);

	if (!IS_WRITE && !IS_WRITEV && !(IS_MMAP && ARGUMENT_3(registers) & EXECUTABLE))
		return 0;
	if (!has_turn(lane, AT_CALL))
		return 0;
	if (IS_WRITE)
		note_write(SYSCALL_ARGUMENT_1(registers), ARGUMENT_2(registers), result);
	else if (IS_WRITEV)
		note_vector_write(SYSCALL_ARGUMENT_1(registers), ARGUMENT_2(registers), result);
	else
		note_library(ctx, SYSCALL_ARGUMENT_5(registers));
	return 0;
}
