// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Reads a task's identity, ancestry, paths and memory while they still exist.
#pragma once

#define MAX_PATH_STEPS 20
#define MAX_COMPONENT 128
#define FILE_TYPE_MASK 0170000
#define REGULAR_FILE 0100000
#define TMPFS_MAGIC 0x01021994

enum { LIMIT_CPU = 0, LIMIT_CORE = 4, LIMIT_TASKS = 6, LIMIT_FILES = 7, LIMIT_ADDRESS_SPACE = 9 };

// Reading the length back from memory hides its history from the verifier, so loop states merge.
INLINE u64 text_end(struct text *text)
{
	return *(volatile u64 *)&text->used & (TEXT_SIZE - 1);
}

INLINE void text_advance(struct text *text, long length)
{
	// Without a branch, which would multiply the ways through each loop that appends.
	s64 start = text_end(text), fits = (start + length - TEXT_SIZE) >> 63, failed = length >> 63;

	OPAQUE(fits);
	OPAQUE(failed);
	text->used = start + (length & fits & ~failed);
}

INLINE void append_string(struct text *text, const void *string)
{
	text_advance(text,
		     bpf_probe_read_kernel_str(text->bytes + text_end(text), MAX_COMPONENT, string));
}

// Nonzero on failure.
INLINE long append_from_page(struct text *text, u64 address, u64 length)
{
	OPAQUE(length);
	length &= MAX_PIECE - 1;
	if (read_in_page(text->bytes + text_end(text), length, address))
		return 1;
	text_advance(text, length);
	return 0;
}

// Only for the current task: a probe cannot read another's user memory.
INLINE u32 append_arguments(struct text *text, struct task_struct *task)
{
	struct mm_struct *mm = READ(task, mm);
	u64 start = READ(mm, arg_start);
	u64 length = READ(mm, arg_end) - start, first = SMALL_PAGE - (start & (SMALL_PAGE - 1));

	if (length >= MAX_PIECE)
		length = MAX_PIECE - 1;
	if (first > length)
		first = length;
	if (!append_from_page(text, start, first))
		append_from_page(text, start + first, length - first);
	return text->used;
}

// A path too deep to finish is left out, since its tail would name another file.
INLINE u32 append_components(struct text *text, struct path *path, volatile u32 *mount_start)
{
	struct dentry *entry = READ(path, dentry);
	struct mount *mount = mount_of(READ(path, mnt));
	u64 before = text->used;

	BRANCHING_LOOP
	for (int step = 0; step < MAX_PATH_STEPS; step++) {
		STOP_UNLESS(entry);

		struct dentry *parent = READ(entry, d_parent);

		if (entry != READ(mount, mnt.mnt_root) && entry != parent) {
			append_string(text, READ(entry, d_name.name));
			entry = parent;
			continue;
		}
		if (mount_start && *mount_start == ABSENT)
			*mount_start = text->used;

		struct mount *above = READ(mount, mnt_parent);

		if (above == mount)
			return text->used;
		entry = READ(mount, mnt_mountpoint);
		mount = above;
	}
	return text->used = before;
}

INLINE u32 append_path(struct text *text, struct file *file)
{
	return append_components(text, &file->f_path, NULL);
}

INLINE void describe_place(struct place *out, struct text *text, struct file *file, u64 offset)
{
	struct inode *inode = READ(file, f_inode);
	struct super_block *filesystem = READ(inode, i_sb);
	struct shmem_sb_info *tmpfs = READ(filesystem, s_fs_info);

	out->known = (u64)inode ? 1 : 0;
	out->offset = offset;
	out->size = READ(inode, i_size);
	out->inode = READ(inode, i_ino);
	out->tmpfs = READ(filesystem, s_magic) == TMPFS_MAGIC;
	out->capacity = READ(tmpfs, max_blocks) * READ(filesystem, s_blocksize);
	out->mount_start = ABSENT;
	out->path_end = append_components(text, &file->f_path, &out->mount_start);
}

INLINE struct file *file_of(struct task_struct *task, u32 descriptor)
{
	struct files_struct *files = READ(task, files);
	struct fdtable *table = READ(files, fdt);
	struct file *file = NULL;

	if (descriptor < READ(table, max_fds))
		bpf_probe_read_kernel(&file, sizeof(file), READ(table, fd) + descriptor);
	return file;
}

INLINE bool is_regular(struct file *file)
{
	struct inode *inode = READ(file, f_inode);

	return (READ(inode, i_mode) & FILE_TYPE_MASK) == REGULAR_FILE;
}

#define WORD(a, b, c, d, e, f, g, h)                                                           \
	((u64)(a) | (u64)(b) << 8 | (u64)(c) << 16 | (u64)(d) << 24 | (u64)(e) << 32 | (u64)(f) << 40 | \
	 (u64)(g) << 48 | (u64)(h) << 56)

// Eight bytes of a file's name, to compare with a WORD.
INLINE u64 name_start(struct file *file, const int skipped)
{
	struct dentry *entry = READ(file, f_path.dentry);
	u64 word = 0;

	bpf_probe_read_kernel(&word, sizeof(word), READ(entry, d_name.name) + skipped);
	return word;
}

// The task's id as its own namespace sees it.
INLINE u32 own_id(struct task_struct *task)
{
	struct pid *pid = READ(task, thread_pid);

	return READ(pid_at_level(pid, READ(pid, level)), nr);
}

// Ends with the root's empty name, which tells "/" from a path that could not be read.
INLINE u32 append_cgroup(struct text *text, struct cgroup *cgroup)
{
	struct kernfs_node *node = READ(cgroup, kn);

	BRANCHING_LOOP
	for (int step = 0; step < MAX_PATH_STEPS; step++) {
		STOP_UNLESS(node);
		append_string(text, READ(node, name));
		node = kernfs_parent_of(node);
	}
	return text->used;
}

// On cgroup v1 everything is in the root of v2, but systemd gives each unit a cgroup for its pids.
INLINE struct cgroup *unit_cgroup_of(struct task_struct *task)
{
	struct css_set *set = READ(task, cgroups);
	struct cgroup *unified = READ(set, dfl_cgrp);
	struct cgroup_subsys_state *pids = (void *)pids_cgroup_of(task);

	return kernfs_parent_of(READ(unified, kn)) || !pids ? unified : READ(pids, cgroup);
}

INLINE void describe_process(struct process *out, struct task_struct *task)
{
	struct task_struct *leader = READ(task, group_leader);
	struct pid *pid = READ(leader, thread_pid);
	struct upid *innermost = pid_at_level(pid, READ(pid, level));
	struct pid_namespace *namespace = READ(innermost, ns);
	struct cred *credentials = READ(task, real_cred);
	struct mm_struct *mm = READ(task, mm);
	struct file *exe = READ(mm, exe_file);
	struct dentry *exe_entry = READ(exe, f_path.dentry);

	out->key = key_of(task);
	out->uid = READ(credentials, uid.val);
	out->ids_differ = (out->uid ^ READ(credentials, euid.val)) |
			  (READ(credentials, gid.val) ^ READ(credentials, egid.val));
	out->kernel_pid = READ(task, tgid);
	out->ns_pid = READ(innermost, nr);
	out->pid_namespace = READ(namespace, ns.inum);
	bpf_probe_read_kernel_str(out->comm, NAME_SIZE, &leader->comm);
	bpf_probe_read_kernel_str(out->program, NAME_SIZE, READ(exe_entry, d_name.name));
}

// The task, then its ancestors. A kernel_pid of 0 ends the list.
INLINE void describe_lineage(struct process *out, struct task_struct *task)
{
	BRANCHING_LOOP
	for (int generation = 0; generation <= MAX_ANCESTORS; generation++) {
		describe_process(&out[generation], task);
		if (!out[generation].kernel_pid)
			return;
		task = READ(task, real_parent);
	}
}

// A per-CPU counter can be below zero while other CPUs hold part of the count.
INLINE u64 rss_pages(struct mm_struct *mm, const int index)
{
	s64 pages = rss_counter(mm, index);

	return pages & ~(pages >> 63);
}

INLINE void describe_memory(struct memory *out, struct task_struct *task)
{
	struct mm_struct *mm = READ(task, mm);

	out->known = (u64)mm ? 1 : 0;
	out->file = rss_pages(mm, 0);
	out->anon = rss_pages(mm, 1);
	out->swap = rss_pages(mm, 2);
	out->shmem = rss_pages(mm, 3);
	out->peak = READ(mm, hiwater_rss);
}
