// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The files that a dying process has open: the shard it was reading, the checkpoint it was writing.

#define MAX_DESCRIPTORS LOOP_BOUND(1024, 64)
#define FIRST_OWN_DESCRIPTOR 3
#define LARGE_FILE (8 << 20)
#define OPENED_FOR_WRITING 0x2

PER_CPU_LANES(files_scratch, struct files_event);

SUBPROGRAM(int, note_file, u64 address, u32 lane)
{
	struct files_event *event = LANE(files_scratch, lane);
	struct file *file = (struct file *)address;
	struct inode *inode = READ(file, f_inode);
	u64 size = READ(inode, i_size);
	bool writing = READ(file, f_mode) & OPENED_FOR_WRITING;

	if (!event || !is_regular(file))
		return 0;
	if ((size < LARGE_FILE && !writing) || event->count >= MAX_FILES)
		return 0;

	u32 path_end = append_path(&event->text, file);
	struct open_file *entry = &event->files[*(volatile u64 *)&event->count & (MAX_FILES - 1)];

	*entry = (struct open_file){ .size = size, .writing = writing, .path_end = path_end };
	event->count++;
	return 0;
}

SUBPROGRAM(int, note_descriptor, u64 table, u32 size, u32 descriptor, u32 lane)
{
	u64 file = 0;

	if (descriptor < size)
		bpf_probe_read_kernel(&file, sizeof(file), (u64 *)table + descriptor);
	return file ? note_file(file, lane) : 0;
}

INLINE void report_open_files(void *ctx, struct task_struct *task, struct process_key *key, const enum lane lane)
{
	struct files_event *event = LANE(files_scratch, lane);
	struct files_struct *files = READ(task, files);
	struct fdtable *table = READ(files, fdt);
	u64 entries = (u64)READ(table, fd);
	u32 size = READ(table, max_fds);

	if (!event)
		return;
	event->header = new_header(FILES_OPEN, key);
	event->count = event->text.used = 0;
	// Downwards, so that if there are too many, the most recently opened tend to be kept.
	LOOP_OF_CALLS
	for (u32 descriptor = MAX_DESCRIPTORS - 1; descriptor >= FIRST_OWN_DESCRIPTOR; descriptor--)
		note_descriptor(entries, size, descriptor, lane);
	if (event->count)
		EMIT_DETAIL(ctx, event, SIZE_WITH_TEXT(event));
}

// A relative core_pattern starts there.
INLINE void report_working_folder(void *ctx, struct task_struct *task, struct process_key *key)
{
	struct files_event *event = LANE(files_scratch, USUAL_LANE);
	struct fs_struct *folders = READ(task, fs);

	if (!event)
		return;
	event->header = new_header(CORE_DUMPED, key);
	event->text.used = 0;
	append_components(&event->text, &folders->pwd, NULL);
	EMIT_WITH_TEXT(ctx, event);
}

INLINE void report_arguments(void *ctx, struct task_struct *task, struct process_key *key)
{
	struct files_event *event = LANE(files_scratch, SPARE_LANE);

	if (!event)
		return;
	event->header = new_header(DESCRIBED, key);
	event->text.used = 0;
	append_arguments(&event->text, task);
	EMIT_WITH_TEXT(ctx, event);
}
