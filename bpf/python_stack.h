// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Sends a thread's Python stack. Whatever is not of the expected type ends the walk, so a stack
// can be short but not wrong.
#pragma once

#define MAX_NAME_BYTES 400
#define LINE_WORDS_PER_STACK 32768
#define STRING_IS_COMPACT 0x20
#define STRING_IS_ASCII 0x40

struct stack_walk {
	u64 busy;
	u64 previous_file;
	struct stack_event event;
	u8 frames[STACK_SIZE + 2 * MAX_USER_COPY];
};

PER_CPU_SLOT(stack_scratch, struct stack_walk);

// Its size in the low half and its characters' width in the high one; 0 on failure.
SUBPROGRAM(u32, append_python_string, u32 pid, u64 string)
{
	struct interpreter *python = LOOKUP(interpreters, &pid);
	struct stack_walk *walk = SLOT(stack_scratch);

	if (!python || !walk)
		return 0;

	struct python_layout *layout = &python->layout;
	u8 state = user_word(string + layout->string_state), width = state >> 2 & 7;
	u64 size = user_word(string + layout->string_length) * width;
	u64 data = string + (state & STRING_IS_ASCII ? layout->string_ascii_data : layout->string_wide_data);

	if (user_word(string + layout->object_type) != python->string_type || !(state & STRING_IS_COMPACT))
		return 0;
	if (size > MAX_NAME_BYTES) {
		data += size - MAX_NAME_BYTES;
		size = MAX_NAME_BYTES;
	}

	u64 used = *(volatile u64 *)&walk->event.used;

	if (used > STACK_SIZE || read_across_pages(walk->frames + used, size, data))
		return 0;
	walk->event.used += size;
	return (u32)width << 16 | size;
}

// Below zero for a frame that has not started, which a traceback leaves out too.
INLINE s64 position_in(u64 frame, u64 code, struct python_layout *layout)
{
	s64 position = (s64)(user_word(frame + layout->frame_instruction) - code - layout->code_instructions) >> 1;
	bool started = position >= (s32)user_word(code + layout->code_first_traceable) ||
		       (u8)user_word(frame + layout->frame_owner) == OWNED_BY_GENERATOR;

	return started ? position : -1;
}

// Zero when it cannot be read, or does not fit.
SUBPROGRAM(int, append_frame, u32 pid, u64 frame)
{
	struct interpreter *python = LOOKUP(interpreters, &pid);
	struct stack_walk *walk = SLOT(stack_scratch);
	u64 code = code_of(pid, frame);

	if (!python || !walk || code == UNREADABLE)
		return 0;
	if (!code)
		return 1;

	struct python_layout *layout = &python->layout;
	s64 position;

	if (layout->code_instructions == ABSENT)
		position = (s32)user_word(frame + layout->frame_instruction);
	else if ((position = position_in(frame, code, layout)) < 0)
		return 1;

	s32 line = line_of(pid, code, position);
	u64 file = user_word(code + layout->code_file), start = *(volatile u64 *)&walk->event.used;

	if (start > STACK_SIZE - sizeof(struct frame) - 2 * MAX_NAME_BYTES)
		return 0;
	walk->event.used += sizeof(struct frame);

	bool same_file = file == walk->previous_file;
	u32 file_shape = same_file ? 0 : append_python_string(pid, file);
	u32 name_shape = append_python_string(pid, user_word(code + layout->code_name));
	struct frame described = { line, file_shape, name_shape, file_shape >> 16, name_shape >> 16 };

	if (!name_shape || !(same_file || file_shape)) {
		walk->event.used = start;
		return 0;
	}
	walk->previous_file = file;
	bpf_probe_read_kernel(walk->frames + start, sizeof(described), &described);
	return 1;
}

// Nonzero when it reached the outermost frame.
SUBPROGRAM(int, append_frames, u32 pid, u64 frame)
{
	struct interpreter *python = LOOKUP(interpreters, &pid);

#pragma nounroll
	for (int depth = 0; depth < MAX_FRAMES; depth++) {
		STOP_UNLESS(python);
		if (!append_frame(pid, frame))
			return 0;
		if (!(frame = user_word(frame + python->layout.frame_previous)))
			return 1;
	}
	return 0;
}

// `thread` shares the current task's memory, and is either that task or not running.
INLINE void report_stack(void *ctx, struct task_struct *thread, struct process_key *key, u32 signal)
{
	struct interpreter *python = interpreter_of(current_task(), key);
	struct stack_walk *walk = SLOT(stack_scratch);
	struct line_search *search = SLOT(line_scratch);

	if (!python || !walk || !search)
		return;
	// A walk from a function's entry can be preempted by another on the same CPU.
	if (walk->busy) {
		omit(key->pid, OMITTED_STACK);
		return;
	}
	walk->busy = 1;

	u64 frame = innermost_frame(key->pid, python, thread);

	if (frame == UNREADABLE)
		omit(key->pid, OMITTED_STACK);
	walk->previous_file = walk->event.used = 0;
	search->words_allowed = LINE_WORDS_PER_STACK;
	walk->event.complete = !frame || append_frames(key->pid, frame);
	walk->event.header = new_header(STACK_TAKEN, key);
	walk->event.thread = READ(thread, pid);
	walk->event.is_main = READ(thread, group_leader) == thread;
	walk->event.signal = signal;
	bpf_probe_read_kernel_str(walk->event.thread_name, NAME_SIZE, &thread->comm);

	u64 used = *(volatile u64 *)&walk->event.used;

	// That the main thread runs no Python code any more is news too.
	if (used <= STACK_SIZE && (used || (walk->event.is_main && walk->event.complete)))
		EMIT_DETAIL(ctx, &walk->event, sizeof(walk->event) + used);
	walk->busy = 0;
}
