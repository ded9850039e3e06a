// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// How probes declare maps, read kernel fields and send events when bcc compiles them.
//
// bcc cannot link one function to another, so it only compiles. Each map and subprogram gets a
// number here, and a note from which bcc/linking.py resolves it. bcc rewrites only its main file,
// and so leaves all of this as it is. KERNEL_HAS_* come from bcc/features.py.
#pragma once

#define INLINE static inline __attribute__((always_inline))
// bcc hands out the functions that are declared like this.
#define EXPORTED(name) __attribute__((section(".bpf.fn." #name)))
// Six constants, in the place of a function's first instructions.
#define NOTE(name, a, b, c, d, e, f)                                                             \
	EXPORTED(name) void name(void)                                                           \
	{                                                                                        \
		asm volatile(".long %0, %1, %2, %3, %4, %5" ::"i"(a), "i"(b), "i"(c), "i"(d), "i"(e), \
			     "i"(f));                                                            \
	}
// Beyond every helper's number, and every descriptor that bcc could take for a map of its own.
#define NEW_NUMBER (0x40000000 + __COUNTER__)

#define SIXTH(a, b, c, d, e, f, ...) f
#define COUNT_ARGUMENTS(...) (sizeof(#__VA_ARGS__) == sizeof("void") ? 0 : SIXTH(__VA_ARGS__, 5, 4, 3, 2, 1))
// Its callers call a helper of that number.
#define SUBPROGRAM(result, name, ...)                                                  \
	enum { number_of_##name = NEW_NUMBER };                                        \
	static result (*const name)(__VA_ARGS__) = (void *)number_of_##name;           \
	NOTE(subprogram_##name, number_of_##name, COUNT_ARGUMENTS(__VA_ARGS__), 0, 0, 0, 0) \
	EXPORTED(body_##name) result body_##name(__VA_ARGS__)

// The verifier seldom merges the ways through a loop, but does those through straight code.
#define BRANCHING_LOOP _Pragma("unroll")
// Kept apart from the loop's count, which the compiler could otherwise neither unroll nor prove.
#define STOP_UNLESS(condition) asm volatile(""); if (!(condition)) break
// Otherwise each call is verified anew, with all its branches.
#ifdef KERNEL_HAS_GLOBAL_SUBPROGRAMS
#define CALLS_ARE_VERIFIED_ONCE 1
#define LOOP_OF_CALLS _Pragma("nounroll")
#else
#define CALLS_ARE_VERIFIED_ONCE 0
#define LOOP_OF_CALLS BRANCHING_LOOP
#endif

// By number, since each release of bcc declares other helpers and redefines some. Before 0.26 it
// aborts at a call through a cast, so each is a constant.
#define HELPER(number, result, name, ...) static result (*const name)(__VA_ARGS__) = (void *)number
#undef bpf_probe_read_kernel
#undef bpf_probe_read_kernel_str
#undef bpf_probe_read_user
#undef bpf_probe_read_user_str
#define READER(number, name) HELPER(number, long, name, void *, u32, const void *)
#ifdef KERNEL_HAS_SEPARATE_READS
READER(112, call_read_user);
READER(113, call_read_kernel);
READER(114, call_read_user_string);
READER(115, call_read_kernel_string);
#define bpf_probe_read_user call_read_user
#define bpf_probe_read_user_str call_read_user_string
#else
READER(4, call_read_kernel);
READER(45, call_read_kernel_string);

// The older helpers read anything, and a job must not be able to point them at the kernel.
// arm64 tells the two halves apart by bit 55.
INLINE const void *only_if_user(const void *pointer)
{
	u64 address = (u64)pointer, refused = (s64)(address | address << 8) >> 63;

	asm volatile("" : "+r"(refused)); // or the compiler makes a branch of it
	return (void *)(address & ~refused);
}
#define bpf_probe_read_user(to, size, from) call_read_kernel(to, size, only_if_user(from))
#define bpf_probe_read_user_str(to, size, from) call_read_kernel_string(to, size, only_if_user(from))
#endif
#define bpf_probe_read_kernel call_read_kernel
#define bpf_probe_read_kernel_str call_read_kernel_string
#define bpf_get_stack call_get_stack
HELPER(1, void *, call_lookup, void *, const void *);
HELPER(2, int, call_store, void *, const void *, const void *, u64);
HELPER(3, int, call_delete, void *, const void *);
HELPER(25, int, call_perf_output, void *, void *, u64, void *, u64);
HELPER(67, long, call_get_stack, void *, void *, u32, u64);
HELPER(130, long, call_ring_output, void *, void *, u64, u64);
HELPER(134, u64, call_ring_query, void *, u64);

#define MAP(name, kind, flags, key_size, value_size, entries) \
	enum { number_of_##name = NEW_NUMBER };               \
	NOTE(map_##name, number_of_##name, kind, key_size, value_size, entries, flags) \
	struct takes_a_semicolon
#define HASH_MAP(name, key, value, entries) MAP(name, 1, 0, sizeof(key), sizeof(value), entries)
#define LRU_MAP(name, key, value, entries) MAP(name, 9, 0, sizeof(key), sizeof(value), entries)
#define PREFIX_MAP(name, key, value, entries) MAP(name, 11, 1, sizeof(key), sizeof(value), entries)
#define GLOBAL_SLOT(name, value) MAP(name, 2, 0, sizeof(u32), sizeof(value), 1)
#define PER_CPU_SLOT(name, value) MAP(name, 6, 0, sizeof(u32), sizeof(value), 1)
#define PER_CPU_LANES(name, value) MAP(name, 6, 0, sizeof(u32), sizeof(value), 2)

#define MAP_OF(map) ((void *)bpf_pseudo_fd(1, number_of_##map))
#define LOOKUP(map, key) call_lookup(MAP_OF(map), key)
#define UPDATE(map, key, value) call_store(MAP_OF(map), key, value, 0)
#define INSERT(map, key, value) call_store(MAP_OF(map), key, value, 1)
#define DELETE(map, key) call_delete(MAP_OF(map), key)
#define LANE(map, lane) LOOKUP(map, &(u32){ lane })
#define SLOT(map) LANE(map, 0)

#define BUFFER_SIZE (4 << 20)
// OUTPUT is nonzero when the event did not fit. A perf buffer does not tell its backlog.
#ifdef KERNEL_HAS_RING_BUFFER
MAP(events, 27, 0, 0, 0, BUFFER_SIZE);
#define BACKLOG call_ring_query(MAP_OF(events), 0)
#define OUTPUT(ctx, event, bytes) call_ring_output(MAP_OF(events), event, bytes, 0)
#else
MAP(events, 4, 0, sizeof(u32), sizeof(u32), POSSIBLE_CPUS);
#define BACKLOG 0
#define THIS_CPU 0xFFFFFFFFULL
#define OUTPUT(ctx, event, bytes)                                                          \
	({                                                                                 \
		u64 size_ = bytes;                                                         \
		((struct header *)(event))->size = size_;                                  \
		call_perf_output(ctx, MAP_OF(events), THIS_CPU, event, size_);             \
	})
#endif

#define PROGRAM(name, context) EXPORTED(name) int name(context)
#define RAW_TRACEPOINT(name) PROGRAM(on_##name, u64 *ctx)
// Kernels that need backup probes get the libbpf tier.
#define BACKUP_PROBE(name, work)
// A kprobe, since fentry needs BTF.
#define FUNCTION_ENTRY(name) PROGRAM(on_##name, void *ctx)
#define KERNEL_PROBE(name) PROGRAM(name, void *ctx)
#define USER_FUNCTION_ENTRY(name) PROGRAM(on_##name, void *ctx)
#define ARGUMENT(index) (ctx[index])
#define FUNCTION_ARGUMENT ARGUMENT_1(ctx)

// The comma drops a const, which the kernel gives some fields.
#define READ(pointer, field)                                                     \
	({                                                                       \
		typeof(((void)0, (pointer)->field)) value_;                      \
		bpf_probe_read_kernel(&value_, sizeof(value_), &(pointer)->field); \
		value_;                                                          \
	})
