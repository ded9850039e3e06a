// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Since Linux 7.0 a task can be preempted inside a probe. Until it runs again, the kernel skips that
// probe for every other task on the CPU, and other probes find its scratch memory half written.
// So such a probe has a copy that runs after it, and does the work if the first has not.
#pragma once

#define TURNS 4096

// Which of two scratch slots to use. Backup probes get the spare one, and so do the probes on
// signals, which run with interrupts off.
enum lane { USUAL_LANE, SPARE_LANE };
enum occasion { AT_FORK, AT_EXEC, AT_SOCKET, AT_CALL, OCCASIONS };

struct turns {
	u32 taken[TURNS];
};

GLOBAL_SLOT(turns, struct turns);
// How many forks and execs a backup probe has made up for.
GLOBAL_SLOT(backups_used, u64);

#define GUARDED_TRACEPOINT(name)                                          \
	INLINE int handle_##name(u64 *ctx, const enum lane lane);         \
	RAW_TRACEPOINT(name) { return handle_##name(ctx, USUAL_LANE); }   \
	BACKUP_PROBE(name, handle_##name(ctx, SPARE_LANE))                \
	INLINE int handle_##name(u64 *ctx, const enum lane lane)

// Noted for each thread, since it can move to another CPU between the two probes.
INLINE bool has_turn(const enum lane lane, const enum occasion occasion)
{
	struct turns *all = SLOT(turns);
	u64 thread = (u32)bpf_get_current_pid_tgid();
	u32 ticket = thread * OCCASIONS + occasion + 1;

	if (!all)
		return lane == USUAL_LANE;

	u32 *taken = &all->taken[thread & (TURNS - 1)];
	bool was_taken = lane == SPARE_LANE && *taken == ticket;

	if (lane == USUAL_LANE || was_taken) {
		*taken = was_taken ? 0 : ticket;
		return !was_taken;
	}

	u64 *count = occasion <= AT_EXEC ? SLOT(backups_used) : NULL;

	if (count)
		__sync_fetch_and_add(count, 1);
	return 1;
}
