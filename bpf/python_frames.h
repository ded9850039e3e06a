// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Finds a thread's frames in CPython. User space says where the interpreter is, and its layout.
#pragma once

#define MAX_INTERPRETERS 4
#define THREADS_AT_ONCE 64 // and as many times
#define IS_A_STATE 1ULL
#define MAX_FRAMES 256
// Frames of this owner or a later one are the interpreter's own, and have no code.
#define OWNED_BY_INTERPRETER 3
#define OWNED_BY_GENERATOR 1
#define REFERENCE_TAG 3ULL
// More than glibc's struct pthread on arm64, and less than two of them.
#define DESCRIPTOR_SIZE 3072

HASH_MAP(interpreters, u32, struct interpreter, 8192);

INLINE struct interpreter *interpreter_of(struct task_struct *task, struct process_key *key)
{
	struct interpreter *python = LOOKUP(interpreters, &key->pid);
	struct mm_struct *mm = READ(task, mm);

	return python && python->start == key->start && python->start_stack == READ(mm, start_stack) ?
		       python :
		       NULL;
}

INLINE void inherit_interpreter(struct process_key *parent, struct process_key *child)
{
	struct interpreter *python = LOOKUP(interpreters, &parent->pid);

	if (!python || python->start != parent->start)
		return;

	struct interpreter copy = *python;

	copy.start = child->start;
	UPDATE(interpreters, &child->pid, &copy);
}

// An address at or shortly after pthread_self(), by which CPython knows a thread.
INLINE u64 thread_pointer_of(struct task_struct *task, u32 native_id)
{
	if (IS_X86)
		return X86_THREAD(task, fsbase);

	// arm64 saves the register only when the task leaves its CPU, which a young one may not have
	// done. glibc also tells the kernel where in the thread's descriptor its id is.
	u64 id_at = (u64)READ(task, clear_child_tid);

	return (u32)user_word(id_at) == native_id ? id_at : ARM64_THREAD(task, uw.tp_value);
}

// Looks through the next thread states for the task's own, and returns its innermost frame.
// Failing that, it returns the state to go on with, plus IS_A_STATE.
SUBPROGRAM(u64, own_frame_among, u32 pid, u64 state, u64 native_id, u64 thread_pointer)
{
	struct interpreter *python = LOOKUP(interpreters, &pid);

	if (!python)
		return UNREADABLE;

	struct python_layout *layout = &python->layout;
	// The native id came with 3.11.
	volatile u64 id = thread_pointer ?: native_id, id_at = thread_pointer ? layout->thread_id : layout->thread_native_id;
	volatile u64 reach = thread_pointer && !IS_X86 ? DESCRIPTOR_SIZE : 0;

#pragma nounroll
	for (int count = 0; count < THREADS_AT_ONCE; count++) {
		STOP_UNLESS(state + 1 > 1 && id - user_word(state + id_at) > reach);
		state = user_word(state + layout->thread_next);
	}
	if (state + 1 <= 1)
		return state;
	if (id - user_word(state + id_at) > reach)
		return state | IS_A_STATE;

	u64 frame = user_word(state + layout->thread_frame);

	if (layout->cframe_frame != ABSENT)
		frame = user_word(frame + layout->cframe_frame);
	// A thread that is being started has its maker's id until it runs.
	return frame ?: user_word(state + layout->thread_next) | IS_A_STATE;
}

SUBPROGRAM(u64, frame_in_interpreter, u32 pid, u64 interpreter, u64 task)
{
	struct interpreter *python = LOOKUP(interpreters, &pid);

	if (!python)
		return UNREADABLE;

	u64 native_id = own_id((struct task_struct *)task);
	u64 thread_pointer = thread_pointer_of((struct task_struct *)task, native_id);
	u64 found = user_word(interpreter + python->layout.interpreter_threads) | IS_A_STATE;

#pragma nounroll
	for (int count = 0; count < THREADS_AT_ONCE; count++) {
		STOP_UNLESS(found & IS_A_STATE && found != UNREADABLE);
		found = own_frame_among(pid, found - IS_A_STATE, native_id, thread_pointer);
	}
	return found & IS_A_STATE ? UNREADABLE : found;
}

// 0 when the task is running no Python code; UNREADABLE when that cannot be told.
INLINE u64 innermost_frame(u32 pid, struct interpreter *python, struct task_struct *task)
{
	u64 interpreter = user_word(python->runtime + python->layout.runtime_interpreters);

	BRANCHING_LOOP
	for (int count = 0; count < MAX_INTERPRETERS; count++) {
		STOP_UNLESS(interpreter);

		u64 frame = frame_in_interpreter(pid, interpreter, (u64)task);

		if (frame)
			return frame;
		interpreter = user_word(interpreter + python->layout.interpreter_next);
	}
	return interpreter ? UNREADABLE : 0;
}

// The frame's code object; 0 for a frame that has none; UNREADABLE for what is no frame.
SUBPROGRAM(u64, code_of, u32 pid, u64 frame)
{
	struct interpreter *python = LOOKUP(interpreters, &pid);

	if (!python)
		return UNREADABLE;

	struct python_layout *layout = &python->layout;

	if (layout->frame_owner != ABSENT) {
		u8 owner = user_word(frame + layout->frame_owner);

		if (owner >= OWNED_BY_INTERPRETER)
			return owner <= OWNED_BY_INTERPRETER + 1 ? 0 : UNREADABLE;
	}

	u64 code = user_word(frame + layout->frame_code) & ~REFERENCE_TAG;

	return user_word(code + layout->object_type) == python->code_type ? code : UNREADABLE;
}

// Whether the main script is still on the stack. After an uncaught exception it is not.
// UNWOUND is OVER where it is the interpreter itself that runs, and no exit handler.
SUBPROGRAM(u32, script_state, u32 pid, u64 start)
{
	struct task_struct *task = current_task();
	struct interpreter *python = interpreter_of(task, &(struct process_key){ start, pid });

	if (READ(task, group_leader) != task)
		return OTHER_THREAD;
	if (!python)
		return SCRIPT_UNKNOWN;

	volatile u64 outermost = 0, before_it = 0;
	u64 frame = innermost_frame(pid, python, task);

#pragma nounroll
	for (int depth = 0; depth < MAX_FRAMES; depth++) {
		STOP_UNLESS(frame + 1 > 1);
		before_it = outermost;
		outermost = frame;
		frame = user_word(frame + python->layout.frame_previous);
	}
	if (frame)
		return SCRIPT_UNKNOWN;
	if (!outermost)
		return SCRIPT_UNWOUND;

	u64 code = code_of(pid, outermost) ?: code_of(pid, before_it);
	u64 name = user_word(user_word(code + python->layout.code_name) + python->layout.string_ascii_data);

	if (code == UNREADABLE || name == UNREADABLE)
		return SCRIPT_UNKNOWN;
	// Since 3.13 the interpreter prints an uncaught exception with traceback._print_exception_bltin.
	if (name == WORD('_', 'p', 'r', 'i', 'n', 't', '_', 'e'))
		return SCRIPT_UNWOUND;
	return name == WORD('<', 'm', 'o', 'd', 'u', 'l', 'e', '>') ||
			       name == WORD('_', 'r', 'u', 'n', '_', 'm', 'o', 'd') ?
		       SCRIPT_RUNNING :
		       SCRIPT_OVER;
}
