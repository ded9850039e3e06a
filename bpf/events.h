// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// What the probes and user space exchange. rankwatch/sources/bpf/layout.py mirrors it,
// and a test compares the two field by field.
#pragma once

#define NAME_SIZE 16
#define MAX_ANCESTORS 10
#define MAX_FILES 16
#define TEXT_SIZE 8192
#define MAX_PIECE 4096
#define VARIABLE_PREFIX_SIZE 32

#define STACK_SIZE 24576
#define OUTPUT_SIZE 16384
#define OUTPUT_PIECE 1024
#define OUTPUT_MARKS 128
#define ABSENT 0xFFFF

#define MAX_BEATING 128
#define MAX_CALL_SITES 64 // a rank can have two copies of NCCL
#define MAX_COMMUNICATORS 32
#define RECENT_CALLS 16
#define UNKNOWN_SIZE 0xFFFFFFFFFFFFULL
#define PATH_SIZE 1024
#define LARGE_PROCESS (4 << 20) // its memory is listed even if it is not watched

enum event_kind {
	FORKED, EXECUTED, SIGNALLED, DYING, EXITED, OOM_KILLED, DISCONNECTED, FILES_OPEN,
	NOTICED, DESCRIBED, CORE_DUMPED, STACK_TAKEN, REFUSED, TORCH_MAPPED, GROUP_FORMED,
	PYTHON_MAPPED, NCCL_MAPPED, BEATING_FAST, COLLECTIVE_FAILED, OUTPUTS_CROWDED
};
enum signal_origin {
	FROM_PROCESS, FROM_CGROUP_KILL, FROM_PARENT_DEATH, FROM_NAMESPACE_END, FROM_FAULT, FROM_KERNEL
};
enum fault_access { ACCESS_UNKNOWN, ACCESS_READ, ACCESS_WRITE, ACCESS_EXECUTE };
enum shortage { SPACE, QUOTA, OPEN_FILES, NODE_FILES, CGROUP_TASKS, USER_TASKS, NODE_TASKS, MAPPINGS, ADDRESS_SPACE };
enum script_state { SCRIPT_UNKNOWN, SCRIPT_RUNNING, SCRIPT_OVER, OTHER_THREAD, SCRIPT_UNWOUND };
enum site_kind {
	NCCL_CALL, NCCL_POLL, NCCL_INIT, NCCL_INIT_SCALABLE, NCCL_SPLIT,
	GLOO_WORK, GLOO_TRANSFER, GLOO_FINISHED, GLOO_FAILED, NCCL_WORK, NCCL_ABORT
};
// As in c10d::OpType.
enum operation {
	OP_BROADCAST, OP_ALL_REDUCE, OP_REDUCE = 3, OP_ALL_GATHER, OP_GATHER = 7, OP_SCATTER,
	OP_REDUCE_SCATTER, OP_ALL_TO_ALL = 11, OP_SEND, OP_RECV, OP_COALESCED = 17, OP_UNKNOWN = 100
};
enum omission { OMITTED_OUTPUT = 1, OMITTED_CHILDREN = 2, OMITTED_STACK = 4, OMITTED_CALL = 8 };
// A stream's number plus this is the key of a copy, made before a traceback was overwritten.
#define SAVED_COPY 2
enum work_slot { OLDEST_COLLECTIVE, OLDEST_TRANSFER, LAST_POLLED };

// The kernel's own constraints are 0 to 3.
#define CONSTRAINT_UNKNOWN 255

struct settings {
	u32 pid_namespace; // pids in events and in `watched` are as seen from here
	u32 whole_node;
	u64 direct_map_symbol; // where the kernel keeps page_offset_base, or on arm64 memstart_addr
	u64 page_size;
	s64 most_processes, most_outputs;
	s64 outputs_removed; // by user space
};

// Written by the probes only, as the settings are by user space only.
struct usage {
	u64 lost; // events and processes that did not fit
	s64 descendants, outputs;
	u64 crowded_time; // when user space was last asked to make room for output
	u64 registers_offset; // of a system call's arguments, in any task's kernel stack
};

struct watch {
	u64 start;
	u64 budget_time;
	u64 peak_before_exec;
	u64 hung_up; // when it last began to close connections itself
	u64 request_stack_time; // when a handled signal last got it a stack
	u64 traceback_file; // the file, other than its streams, in which it last began one
	u64 traceback_time;
	s64 descendants; // those that have it as their head
	u32 head; // the pid of the rank, or the top of the tree, that it was forked from; 0 in those
	u8 follow_forks, dying;
	u16 omitted;
	u32 stacks_taken;
	u16 needs_description;
	u16 variables_size; // of the kept variables that it got at its exec, or inherited
	u8 signals_reported[32]; // the first counts refused system calls
};

struct variable_prefix {
	u32 bits;
	char text[VARIABLE_PREFIX_SIZE];
};

// A pid and its start time in clock ticks, as in /proc/PID/stat.
struct process_key {
	u64 start;
	u32 pid;
	u32 stream; // only in the keys of `outputs`
};

struct process {
	struct process_key key;
	u32 uid;
	u32 kernel_pid;
	u32 ns_pid;
	u32 pid_namespace;
	u64 ids_differ; // nonzero in a setuid or setgid program
	char comm[NAME_SIZE];
	char program[NAME_SIZE];
};

// In pages.
struct memory {
	u64 known, file, anon, swap, shmem, peak;
};

struct memory_sample {
	struct process_key key;
	struct memory memory;
	u64 locked, pinned;
};

// Pieces of text, back to back. Events carry where each ends, and only the used part is sent.
// Paths are NUL-terminated components, innermost first.
struct text {
	u64 used;
	char bytes[TEXT_SIZE + MAX_PIECE];
};

struct header {
	u32 kind;
	u32 size; // of the whole event; only set for the perf buffer, which pads it
	u64 time;
	struct process_key subject;
};

// A file, and where in it something happened.
struct place {
	u64 known, offset, size, inode;
	u64 tmpfs, capacity;
	u32 mount_start; // the path's components from here on are its mount point
	u32 path_end;
};

// Offsets in CPython's structs, from scripts/python_offsets.py.
struct python_layout {
	u16 runtime_interpreters, interpreter_next, interpreter_threads;
	u16 thread_next, thread_id, thread_native_id, thread_frame, cframe_frame;
	u16 frame_previous, frame_code, frame_instruction, frame_owner;
	u16 code_file, code_name, code_first_line, code_lines, code_instructions, code_first_traceable;
	u16 object_type, bytes_size, bytes_data;
	u16 string_length, string_state, string_ascii_data, string_wide_data;
	u16 line_format;
};

struct interpreter {
	u64 start;
	u64 start_stack; // differs after an exec
	u64 runtime, code_type, string_type;
	struct python_layout layout;
};

struct output_mark {
	u64 time;
	u32 position;
	u32 script;
};

// The end of one stream. Both arrays are rings.
struct output {
	u64 written;
	u64 marks_made;
	u64 save_before; // the position at which a traceback would be overwritten; 0 with none
	struct output_mark marks[OUTPUT_MARKS];
	u8 bytes[OUTPUT_SIZE + OUTPUT_PIECE];
};

// A probed function. `communicator` and `data` are positions among its arguments.
struct call_site {
	u64 address;
	u8 kind, op, communicator, data;
	u16 number_at, op_at; // in PyTorch's piece of work
};

// Written by user space only, as a heartbeat is by the probes only.
struct call_sites {
	u64 start;
	u64 time_per_hit;
	struct call_site sites[MAX_CALL_SITES];
};

// A call is one word: its operation, the low byte of its number, and six bytes of size.
struct communicator {
	u64 address, identity;
	u64 count, transfers;
	u64 time;
	u64 work; // gloo's latest, until that has finished
	u64 polled;
	u64 last, recent[RECENT_CALLS];
	s32 rank, size;
	u16 in_use, is_gloo;
};

// Something of a process: a communicator by its address, or a thread's work_slot.
struct item_key {
	struct process_key process;
	u64 item;
};

// What is kept of each NCCL communicator, also of those that a heartbeat has no room for.
struct formed {
	u64 identity, count, splits;
	s32 rank, size;
};

struct work {
	u64 communicator, number, elements;
	u64 queued, seen;
	u32 op, by_main_thread;
};

struct forming {
	u64 result, before; // where the new communicator will be stored, and what was there
	u64 identity;
	s32 rank, size;
};

struct heartbeat {
	u64 paid_until, alarmed, failed, aborted;
	u64 reductions;
	u64 hits[MAX_CALL_SITES];
	u32 oldest;
	u32 caller; // the thread of the last call, as it knows itself
	struct forming forming;
	struct communicator communicators[MAX_COMMUNICATORS];
};

struct polled_path {
	s32 size, repeats;
	char path[PATH_SIZE];
};

// Filled in for the thread and the pid that are already in it.
struct self_check {
	struct process process;
	u64 thread, start_stack, file_limit;
	struct text text; // the path of its executable
};

struct fork_event {
	struct header header;
	struct process_key parent;
	struct process child;
};

struct exec_event {
	struct header header;
	struct process lineage[MAX_ANCESTORS + 1];
	u32 variables_end;
	u32 arguments_end; // its cgroup follows
	struct text text;
};

struct signal_event {
	struct header header;
	u32 number;
	u32 origin;
	s32 code;
	u32 handled;
	u64 address;
	struct memory memory;
	struct process sender[MAX_ANCESTORS + 1];
	char thread_name[NAME_SIZE];
	u64 cpu_limit, cpu_time; // in seconds and nanoseconds
	u64 instruction;
	struct place code_place, data_place;
	u32 access;
	u32 sender_hung_up; // its terminal has closed
	u32 thread;
	u32 arguments_end;
	u32 exe_end;
	u32 cgroup_end;
	struct text text;
};

struct exit_event {
	struct header header;
	u64 status, omitted;
	u64 core_limit, file_limit;
	struct memory memory;
};

struct oom_event {
	struct header header;
	u32 constraint;
	u32 forced; // by sysrq, not by a lack of memory
	u64 limit;
	u64 usage;
	u32 limit_cgroup_end;
	u32 victim_cgroup_end;
	struct text text;
};

struct disconnect_event {
	struct header header; // the process that lost the connection, and when the peer closed it
	struct process_key peer;
	u64 unprovoked; // it had not just been closing connections itself
};

struct open_file {
	u64 size;
	u32 writing;
	u32 path_end;
};

struct files_event {
	struct header header;
	u64 count;
	struct open_file files[MAX_FILES];
	struct text text;
};

struct failed_syscall_event {
	struct header header;
	u64 shortage;
	u64 limit, used;
	struct place place;
	struct text text; // the file's path, or the cgroup's
};

struct group_event {
	struct header header;
	s32 rank, size;
};

// Followed by its file's name and its function's. With no file, that of the frame before.
struct frame {
	s32 line;
	u16 file_size, name_size;
	u32 file_width, name_width; // bytes in a character
};

struct stack_event {
	struct header header;
	char thread_name[NAME_SIZE];
	u32 thread;
	u32 signal; // the one being delivered to this thread
	u32 is_main;
	u32 complete;
	u64 used; // by the frames that follow, innermost first
};
