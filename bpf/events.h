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

enum event_kind {
	FORKED, EXECUTED, SIGNALLED, DYING, EXITED, OOM_KILLED, DISCONNECTED, FILES_OPEN
};
enum signal_origin { FROM_PROCESS, FROM_CGROUP_KILL, FROM_PARENT_DEATH, FROM_FAULT, FROM_KERNEL };

// The kernel's own constraints are 0 to 3.
#define CONSTRAINT_UNKNOWN 255

struct settings {
	u32 pid_namespace; // pids in events and in `watched` are as seen from here
	u32 whole_node;
	u64 lost; // events and processes that did not fit
};

struct watch {
	u64 start;
	u64 budget_time;
	u64 peak_before_exec;
	u64 hung_up; // when it last began to close connections itself
	u32 follow_forks;
	u32 dying;
	u8 signals_reported[32];
};

struct variable_prefix {
	u32 bits;
	char text[VARIABLE_PREFIX_SIZE];
};

// A pid and its start time in clock ticks, as in /proc/PID/stat.
struct process_key {
	u64 start;
	u32 pid;
	u32 unused;
};

struct process {
	struct process_key key;
	u32 uid;
	u32 kernel_pid;
	u32 ns_pid;
	u32 pid_namespace;
	char comm[NAME_SIZE];
	char program[NAME_SIZE];
};

// In pages.
struct memory {
	u64 known, file, anon, swap, shmem, peak;
};

// Pieces of text, back to back. Events carry where each ends, and only the used part is sent.
// Paths are NUL-terminated components, innermost first.
struct text {
	u64 used;
	char bytes[TEXT_SIZE + MAX_PIECE];
};

struct header {
	u64 kind;
	u64 time;
	struct process_key subject;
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
	u32 arguments_end;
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
	u32 thread;
	u32 arguments_end;
	u32 exe_end;
	u32 cgroup_end;
	struct text text;
};

struct exit_event {
	struct header header;
	u64 status;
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
