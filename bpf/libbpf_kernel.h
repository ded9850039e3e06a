// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The kernel fields that the probes read. libbpf finds their offsets in the kernel's BTF,
// so order and padding do not matter here. A ___suffix marks another layout of the same type.
#pragma once

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct { int counter; } atomic_t;
typedef struct { s64 counter; } atomic64_t;
typedef struct { u32 val; } kuid_t;
typedef struct { unsigned long sig[1]; } sigset_t;

struct ns_common { unsigned int inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { unsigned int level; struct upid numbers[1]; };
struct cred { kuid_t uid; };

struct qstr { const unsigned char *name; };
struct dentry { struct dentry *d_parent; struct qstr d_name; };
struct vfsmount { struct dentry *mnt_root; };
struct mount { struct mount *mnt_parent; struct dentry *mnt_mountpoint; struct vfsmount mnt; };
struct path { struct vfsmount *mnt; struct dentry *dentry; };
struct inode { u16 i_mode; s64 i_size; };
struct file { struct path f_path; struct inode *f_inode; unsigned int f_mode; };
struct fdtable { unsigned int max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };

struct percpu_counter { s64 count; };
struct mm_rss_stat { atomic64_t count[4]; };
struct mm_struct {
	struct percpu_counter rss_stat[4];
	unsigned long hiwater_rss, arg_start, arg_end, env_start, env_end;
	struct file *exe_file;
};
struct mm_struct___atomic_rss { struct mm_rss_stat rss_stat; };

struct kernfs_node { struct kernfs_node *parent; const char *name; };
struct kernfs_node___rcu { struct kernfs_node *__parent; };
struct cgroup { struct kernfs_node *kn; };
struct cgroup_subsys_state { struct cgroup *cgroup; struct cgroup_subsys_state *parent; };
struct css_set { struct cgroup_subsys_state *subsys[1]; struct cgroup *dfl_cgrp; };
struct page_counter { atomic64_t usage; unsigned long max; };
struct mem_cgroup { struct cgroup_subsys_state css; struct page_counter memory; };
enum oom_constraint { CONSTRAINT_NONE };
struct oom_control { struct mem_cgroup *memcg; int order; enum oom_constraint constraint; };

struct sigaction { void *sa_handler; };
struct k_sigaction { struct sigaction sa; };
struct sighand_struct { struct k_sigaction action[1]; };
struct signal_struct {
	atomic_t live;
	int group_exit_code;
	unsigned int flags;
	unsigned long maxrss;
};
union __sifields { struct { void *_addr; } _sigfault; };
struct kernel_siginfo { int si_code; union __sifields _sifields; };

struct task_struct {
	unsigned int flags;
	int pid, tgid, exit_code, pdeath_signal;
	u64 start_boottime;
	char comm[16];
	sigset_t blocked, real_blocked;
	struct task_struct *real_parent, *group_leader;
	struct pid *thread_pid;
	struct mm_struct *mm;
	struct files_struct *files;
	struct cred *real_cred;
	struct css_set *cgroups;
	struct signal_struct *signal;
	struct sighand_struct *sighand;
};

struct sock_common { u32 skc_daddr, skc_rcv_saddr; u16 skc_dport; };
struct sock { struct sock_common __sk_common; int sk_err; };
struct inet_sock { u16 inet_sport; };

#pragma clang attribute pop

enum cgroup_subsys_id { memory_cgrp_id };

#define FIELD_OFFSET(type, field) __builtin_preserve_field_info(((type *)0)->field, 0)
#define FIELD_EXISTS(type, field) __builtin_preserve_field_info(((type *)0)->field, 2)
#define TYPE_SIZE(type) __builtin_preserve_type_info(*(type *)0, 1)
#define ELEMENT(array, type, index) ((type *)((char *)(array) + (index) * TYPE_SIZE(type)))

INLINE s64 rss_counter(struct mm_struct *mm, const int index)
{
	// Linux 6.2 turned the atomic counters into per-CPU ones.
	if (FIELD_EXISTS(struct mm_struct___atomic_rss, rss_stat.count)) {
		struct mm_struct___atomic_rss *old = (void *)mm;

		return READ(ELEMENT(&old->rss_stat.count, atomic64_t, index), counter);
	}
	return READ(ELEMENT(&mm->rss_stat, struct percpu_counter, index), count);
}

INLINE struct kernfs_node *kernfs_parent_of(struct kernfs_node *node)
{
	// Linux 6.15 put the parent under RCU and renamed it.
	if (FIELD_EXISTS(struct kernfs_node___rcu, __parent))
		return READ((struct kernfs_node___rcu *)node, __parent);
	return READ(node, parent);
}

INLINE struct upid *pid_at_level(struct pid *pid, u32 level)
{
	return ELEMENT(&pid->numbers, struct upid, level);
}

INLINE void *signal_handler_of(struct task_struct *task, u32 signal)
{
	struct sighand_struct *handlers = READ(task, sighand);

	return READ(ELEMENT(&handlers->action, struct k_sigaction, signal - 1), sa.sa_handler);
}

INLINE struct mount *mount_of(struct vfsmount *mount)
{
	return (void *)((char *)mount - FIELD_OFFSET(struct mount, mnt));
}

INLINE struct mem_cgroup *memory_cgroup_of(struct task_struct *task)
{
	struct css_set *set = READ(task, cgroups);
	struct mem_cgroup *group = NULL;

	if (__builtin_preserve_enum_value(*(enum cgroup_subsys_id *)memory_cgrp_id, 0)) {
		u32 id = __builtin_preserve_enum_value(*(enum cgroup_subsys_id *)memory_cgrp_id, 1);

		bpf_probe_read_kernel(&group, sizeof(group), (void **)&set->subsys + id);
	}
	return group;
}
