// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// How probes declare maps, read kernel fields and send events when libbpf loads them.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef int s32;
typedef long long s64;
typedef _Bool bool;

#define NULL ((void *)0)
#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
// Verified once however often it is called, which keeps long loops quick to load.
#define SUBPROGRAM(result, name, ...) __attribute__((noinline)) result name(__VA_ARGS__)
#define CALLS_ARE_VERIFIED_ONCE 1
// bcc_loader.h needs these, for older compilers and verifiers.
#define LOOP_OF_CALLS _Pragma("nounroll")
#define BRANCHING_LOOP
#define STOP_UNLESS(condition) if (!(condition)) break

#define HELPER(number, result, name, ...) static result (*const name)(__VA_ARGS__) = (void *)number
HELPER(1, void *, bpf_map_lookup_elem, void *, const void *);
HELPER(2, long, bpf_map_update_elem, void *, const void *, const void *, u64);
HELPER(3, long, bpf_map_delete_elem, void *, const void *);
HELPER(5, u64, bpf_ktime_get_ns, void);
HELPER(14, u64, bpf_get_current_pid_tgid, void);
HELPER(35, u64, bpf_get_current_task, void);
HELPER(67, long, bpf_get_stack, void *, void *, u32, u64);
HELPER(112, long, bpf_probe_read_user, void *, u32, const void *);
HELPER(113, long, bpf_probe_read_kernel, void *, u32, const void *);
HELPER(114, long, bpf_probe_read_user_str, void *, u32, const void *);
HELPER(115, long, bpf_probe_read_kernel_str, void *, u32, const void *);
HELPER(127, long, bpf_seq_write, void *, const void *, u32);
HELPER(130, long, bpf_ringbuf_output, void *, void *, u64, u64);
HELPER(134, u64, bpf_ringbuf_query, void *, u64);

#define MAP(name, kind, flags, key_type, value_type, entries) \
	struct {                                              \
		int (*type)[kind];                            \
		int (*map_flags)[flags];                      \
		int (*key_size)[sizeof(key_type)];            \
		int (*value_size)[sizeof(value_type)];        \
		int (*max_entries)[entries];                  \
	} name SECTION(".maps")
#define HASH_MAP(name, key, value, entries) MAP(name, 1, 0, key, value, entries)
#define LRU_MAP(name, key, value, entries) MAP(name, 9, 0, key, value, entries)
#define PREFIX_MAP(name, key, value, entries) MAP(name, 11, 1, key, value, entries)
#define GLOBAL_SLOT(name, value) MAP(name, 2, 0, u32, value, 1)
#define PER_CPU_SLOT(name, value) MAP(name, 6, 0, u32, value, 1)
#define PER_CPU_LANES(name, value) MAP(name, 6, 0, u32, value, 2)

#define LOOKUP(map, key) bpf_map_lookup_elem(&map, key)
#define UPDATE(map, key, value) bpf_map_update_elem(&map, key, value, 0)
#define INSERT(map, key, value) bpf_map_update_elem(&map, key, value, 1)
#define DELETE(map, key) bpf_map_delete_elem(&map, key)
#define LANE(map, lane) LOOKUP(map, &(u32){ lane })
#define SLOT(map) LANE(map, 0)

#define BUFFER_SIZE (4 << 20)
struct {
	int (*type)[27];
	int (*max_entries)[BUFFER_SIZE];
} events SECTION(".maps");

// Nonzero when the event did not fit.
#define OUTPUT(ctx, event, size) ((void)(ctx), bpf_ringbuf_output(&events, event, size, 0))
#define BACKLOG bpf_ringbuf_query(&events, 0)

#define RAW_TRACEPOINT(name) SECTION("raw_tp/" #name) int on_##name(u64 *ctx)
#define BACKUP_PROBE(name, work) SECTION("raw_tp/" #name) int backup_##name(u64 *ctx) { return work; }
#define FUNCTION_ENTRY(name) SECTION("fentry/" #name) int on_##name(u64 *ctx)
// User space names the function, whose prefix depends on the architecture.
#define CALL_EXIT(name) SECTION("fexit/" #name) int name(u64 *ctx)
#define KERNEL_PROBE(name) SECTION("kprobe/" #name) int name(void *ctx)
#define USER_FUNCTION_ENTRY(name) SECTION("uprobe/" #name) int on_##name(void *ctx)
struct task_iteration {
	void **meta, *task;
};
#define TASK_ITERATOR(name) SECTION("iter/task") int name(struct task_iteration *ctx)
// Read as a plain number, which subprograms can be given.
#define ITERATED_TASK READ(ctx, task)
#define ITERATOR_WRITE(record) bpf_seq_write(*ctx->meta, record, sizeof(*(record)))
#define ARGUMENT(index) (ctx[index])
#define FUNCTION_ARGUMENT ARGUMENT(0)

#define READ(pointer, field)                                                     \
	({                                                                       \
		typeof((pointer)->field) value_;                                 \
		bpf_probe_read_kernel(&value_, sizeof(value_), &(pointer)->field); \
		value_;                                                          \
	})

char LICENSE[] SECTION("license") = "Dual BSD/GPL";
