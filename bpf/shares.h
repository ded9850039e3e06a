// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Keeps one job from filling the tables of processes and of output. The first half of each is open
// to all. The second is for ranks, and for the descendants of those that have few.
#pragma once

#define FEW_DESCENDANTS 32

// The entry that counts the process: its rank's, or that of the top of its tree. NULL if gone.
INLINE struct watch *head_of(struct watch *watch)
{
	return watch->head ? LOOKUP(watched, &watch->head) : watch;
}

INLINE bool has_few_relatives(struct watch *watch)
{
	struct watch *head = head_of(watch);

	return head && head->descendants < FEW_DESCENDANTS;
}

INLINE void count_descendant(u32 head_pid, const s64 change)
{
	struct watch *head = LOOKUP(watched, &head_pid);
	struct usage *used = SLOT(usage);

	if (head)
		__sync_fetch_and_add(&head->descendants, change);
	if (used && head_pid)
		__sync_fetch_and_add(&used->descendants, change);
}

INLINE bool has_room_for_child(struct watch *parent)
{
	struct settings *config = SLOT(settings);
	struct usage *used = SLOT(usage);

	return config && used && (used->descendants < config->most_processes >> 1 || has_few_relatives(parent));
}
