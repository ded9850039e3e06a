// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The rank of a process that no variable names: what it tells PyTorch as it joins a group.

// On c10d::Backend::Backend(int rank, int size), which every backend's constructor calls.
USER_FUNCTION_ENTRY(group_formed)
{
	struct process_key key;

	if (!find_watch(current_task(), &key))
		return 0;

	struct group_event event = { new_header(GROUP_FORMED, &key), ARGUMENT_2(ctx), ARGUMENT_3(ctx) };

	EMIT(ctx, &event);
	return 0;
}
