// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Output, mapped libraries and failures, from system calls. There are three ways to see those, of
// which rankwatch/sources/bpf/call_probes.py loads one. Each leaves as early as it can.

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
// What a call can run out of. A probe on one call leaves out the code for the rest.
enum { OF_TASKS = 1, OF_MAPPINGS = 2, OF_SPACE = 4, OF_FILES = 8, OF_ANYTHING = 15 };

#define NOTE_FAILURE(kind, shortage, detail)                          \
	do {                                                          \
		if (kinds & (kind) && (!is_guarded || has_turn(lane, AT_CALL))) \
			report_failed_syscall(ctx, shortage, detail); \
	} while (0)

INLINE void note_failure(void *ctx, u64 registers, u64 error, const int kinds, const bool is_guarded,
			 const enum lane lane)
{
	if (error != TRY_AGAIN && error != NO_MEMORY && error != TABLE_FULL && error != TOO_MANY_FILES &&
	    error != NO_SPACE && error != OVER_QUOTA)
		return;

	u64 number = SYSCALL_NUMBER(registers);

	if (error == TRY_AGAIN) {
		if (STARTS_A_TASK)
			NOTE_FAILURE(OF_TASKS, NODE_TASKS, 0);
	} else if (error == NO_MEMORY) {
		if (IS_MMAP || IS_MPROTECT)
			NOTE_FAILURE(OF_MAPPINGS, MAPPINGS, ARGUMENT_2(registers));
	} else if (error == NO_SPACE || error == OVER_QUOTA) {
		volatile u64 descriptor = FILLS_A_FILE ? SYSCALL_ARGUMENT_1(registers) : NO_DESCRIPTOR;

		if (FILLS_A_FILE || MAKES_A_FILE)
			NOTE_FAILURE(OF_SPACE, SPACE, descriptor | (u64)(error == OVER_QUOTA) << 32);
	} else {
		NOTE_FAILURE(OF_FILES, OPEN_FILES, error == TABLE_FULL);
	}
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

#define MAPS_CODE(registers) (ARGUMENT_3(registers) & EXECUTABLE)

// The first way: fexit, with a program for each call. Their names say which.
#ifdef CALL_EXIT
// Not ARGUMENT(0), which Linux 5.10 refuses where its BTF only declares the argument's type.
#define REGISTERS first_word(ctx)
#define RESULT ((s64)ARGUMENT(1))

INLINE u64 first_word(u64 *ctx)
{
	u64 word;

	bpf_probe_read_kernel(&word, sizeof(word), ctx);
	return word;
}

#define MAY_RUN_OUT(name, kinds)                                                   \
	CALL_EXIT(after_##name)                                                    \
	{                                                                          \
		if (RESULT < 0)                                                    \
			note_failure(ctx, REGISTERS, -RESULT, kinds, 0, USUAL_LANE); \
		return 0;                                                          \
	}

INLINE int handle_write(u64 *ctx, const enum lane lane)
{
	u64 registers = REGISTERS;

	if (RESULT <= 0)
		note_failure(ctx, registers, -RESULT, OF_SPACE, 1, lane);
	else if (has_turn(lane, AT_CALL))
		note_write(ctx, registers, RESULT);
	return 0;
}

// Here the program that was attached last runs first, so the two swap their parts.
CALL_EXIT(after_write) { return handle_write(ctx, SPARE_LANE); }
CALL_EXIT(backup_write) { return handle_write(ctx, USUAL_LANE); }

CALL_EXIT(after_writev)
{
	if (RESULT <= 0)
		note_failure(ctx, REGISTERS, -RESULT, OF_SPACE, 0, USUAL_LANE);
	else
		note_vector_write(ctx, REGISTERS, RESULT);
	return 0;
}

CALL_EXIT(after_mmap)
{
	if (RESULT < 0)
		note_failure(ctx, REGISTERS, -RESULT, OF_MAPPINGS, 0, USUAL_LANE);
	else if (MAPS_CODE(REGISTERS))
		note_library(ctx, SYSCALL_ARGUMENT_5(REGISTERS));
	return 0;
}

// On the function behind all the calls that start a task.
CALL_EXIT(after_clone)
{
	if ((s32)RESULT == -TRY_AGAIN)
		report_failed_syscall(ctx, NODE_TASKS, 0);
	return 0;
}

MAY_RUN_OUT(openat, OF_FILES | OF_SPACE)
MAY_RUN_OUT(mprotect, OF_MAPPINGS)
MAY_RUN_OUT(pipe2, OF_FILES)
MAY_RUN_OUT(socket, OF_FILES)
MAY_RUN_OUT(socketpair, OF_FILES)
MAY_RUN_OUT(accept4, OF_FILES)
MAY_RUN_OUT(fcntl, OF_FILES)
MAY_RUN_OUT(fallocate, OF_SPACE)
MAY_RUN_OUT(pwrite64, OF_SPACE)
MAY_RUN_OUT(sendfile64, OF_SPACE)
MAY_RUN_OUT(fsync, OF_SPACE)
MAY_RUN_OUT(mkdir, OF_SPACE)
#endif

// The second way: kprobes on the same calls. Output is taken on the way in, since the kernel skips
// return probes while many tasks are inside a call.
KERNEL_PROBE(before_write)
{
	struct usage *used = SLOT(usage);
	u64 registers = ARGUMENT_1(ctx), number = SYSCALL_NUMBER(registers);
	u64 offset = registers - (u64)READ(current_task(), stack);

	if (used && used->registers_offset != offset)
		used->registers_offset = offset;
	if (IS_WRITE)
		note_write(ctx, registers, ARGUMENT_3(registers));
	else if (IS_WRITEV)
		note_vector_write(ctx, registers, ~0U);
	return 0;
}

// A return probe has no arguments, but each task keeps them at the same place on its stack.
KERNEL_PROBE(after_call)
{
	struct usage *used = SLOT(usage);
	u64 result = RETURN_VALUE(ctx);
	u32 error = -result; // one of the functions returns only 32 bits
	bool failed = error && error < SMALL_PAGE, may_be_address = result && !(result & (SMALL_PAGE - 1));

	if (!used || !used->registers_offset || !(failed || may_be_address))
		return 0;

	u64 registers = (u64)READ(current_task(), stack) + used->registers_offset;
	u64 number = SYSCALL_NUMBER(registers);

	if (failed)
		note_failure(ctx, registers, error, OF_ANYTHING, 0, USUAL_LANE);
	else if (IS_MMAP && MAPS_CODE(registers))
		note_library(ctx, SYSCALL_ARGUMENT_5(registers));
	return 0;
}

// The last resort, which runs at the end of every system call on the node.
GUARDED_TRACEPOINT(sys_exit)
{
	u64 registers = ARGUMENT(0);
	s64 result = ARGUMENT(1);

	if (result <= 0) {
		note_failure(ctx, registers, -result, OF_ANYTHING, 1, lane);
		return 0;
	}

	u64 number = SYSCALL_NUMBER(registers);

	if (!IS_WRITE && !IS_WRITEV && !(IS_MMAP && MAPS_CODE(registers)))
		return 0;
	if (!has_turn(lane, AT_CALL))
		return 0;
	if (IS_WRITE)
		note_write(ctx, registers, result);
	else if (IS_WRITEV)
		note_vector_write(ctx, registers, result);
	else
		note_library(ctx, SYSCALL_ARGUMENT_5(registers));
	return 0;
}
