// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The kernel fields that the probes read. libbpf finds their offsets in the kernel's BTF,
// so order and padding do not matter here. A ___suffix marks another layout of the same type.
#pragma once

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct { int counter; } atomic_t;
typedef struct { s64 counter; } atomic64_t;
typedef struct { u32 val; } kuid_t;
typedef struct { u32 val; } kgid_t;
typedef struct { unsigned long sig[1]; } sigset_t;

struct ns_common { unsigned int inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { unsigned int level; struct upid numbers[1]; };
struct user_struct { atomic_t processes; };
struct ucounts { atomic64_t ucount[1], rlimit[1]; };
struct cred { kuid_t uid, euid; kgid_t gid, egid; struct user_struct *user; struct ucounts *ucounts; };

struct qstr { u32 len; const unsigned char *name; };
struct dentry { struct dentry *d_parent; struct qstr d_name; };
struct vfsmount { struct dentry *mnt_root; };
struct mount { struct mount *mnt_parent; struct dentry *mnt_mountpoint; struct vfsmount mnt; };
struct path { struct vfsmount *mnt; struct dentry *dentry; };
struct fs_struct { struct path pwd; };
struct shmem_sb_info { unsigned long max_blocks; };
struct super_block { unsigned long s_magic, s_blocksize; void *s_fs_info; };
struct inode { u16 i_mode; s64 i_size; unsigned long i_ino; struct super_block *i_sb; };
struct file { struct path f_path; struct inode *f_inode; unsigned int f_mode; };
struct fdtable { unsigned int max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };

struct rb_node { struct rb_node *rb_left, *rb_right; };
struct rb_root { struct rb_node *rb_node; };
struct maple_tree { void *ma_root; };
struct maple_range_64 { unsigned long pivot[15]; };

struct percpu_counter { s64 count; };
struct mm_rss_stat { atomic64_t count[4]; };
struct mm_struct {
	struct percpu_counter rss_stat[4];
	unsigned long hiwater_rss, arg_start, arg_end, env_start, env_end, start_stack, total_vm, locked_vm;
	atomic64_t pinned_vm;
	struct file *exe_file;
	struct maple_tree mm_mt;
	int map_count;
	void *pgd;
};
struct mm_struct___rb { struct rb_root mm_rb; };
struct vm_area_struct { unsigned long vm_start, vm_end, vm_pgoff; struct file *vm_file; };
struct vm_area_struct___rb { struct rb_node vm_rb; };
struct mm_struct___atomic_rss { struct mm_rss_stat rss_stat; };

struct kernfs_node { struct kernfs_node *parent; const char *name; };
struct kernfs_node___rcu { struct kernfs_node *__parent; };
struct cgroup { struct kernfs_node *kn; };
struct cgroup_subsys_state { struct cgroup *cgroup; struct cgroup_subsys_state *parent; };
struct css_set { struct cgroup_subsys_state *subsys[1]; struct cgroup *dfl_cgrp; };
struct page_counter { atomic64_t usage; unsigned long max; };
struct mem_cgroup { struct cgroup_subsys_state css; struct page_counter memory; };
struct pids_cgroup { struct cgroup_subsys_state css; atomic64_t counter, limit; };
enum oom_constraint { CONSTRAINT_NONE };
struct oom_control { struct mem_cgroup *memcg; int order; enum oom_constraint constraint; };

struct sigaction { void *sa_handler; };
struct k_sigaction { struct sigaction sa; };
struct sighand_struct { struct k_sigaction action[1]; };
struct rlimit { unsigned long rlim_cur, rlim_max; };
struct task_cputime_atomic { atomic64_t utime, stime; };
struct thread_group_cputimer { struct task_cputime_atomic cputime_atomic; };
struct signal_struct {
	atomic_t live;
	int group_exit_code;
	unsigned int flags;
	unsigned long maxrss;
	struct rlimit rlim[1];
	struct thread_group_cputimer cputimer;
	struct pid *tty_old_pgrp;
};
union __sifields { struct { void *_addr; } _sigfault; };
struct kernel_siginfo { int si_code; union __sifields _sifields; };

struct pt_regs___x86 { unsigned long orig_ax, ax, di, si, dx, cx, r8, r9, sp, ip; };
struct pt_regs___arm64 { u64 regs[31], sp, pc, orig_x0; s32 syscallno; };
struct thread_struct___x86 { unsigned long fsbase, trap_nr, error_code; };
struct task_struct___x86 { struct thread_struct___x86 thread; };
struct thread_struct___arm64 { struct { unsigned long tp_value; } uw; unsigned long fault_code; };
struct task_struct___arm64 { struct thread_struct___arm64 thread; };

struct task_struct {
	unsigned int flags;
	int pid, tgid, exit_code, pdeath_signal;
	void *stack, *clear_child_tid;
	struct fs_struct *fs;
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

struct task_struct___int_cpu { int on_cpu; };
struct task_struct___real_start { u64 real_start_time; };

struct sock_common { u32 skc_daddr, skc_rcv_saddr; u16 skc_dport; };
struct sock { struct sock_common __sk_common; int sk_err; };
struct inet_sock { u16 inet_sport; };

#pragma clang attribute pop

enum cgroup_subsys_id { memory_cgrp_id, pids_cgrp_id };
enum ucount_type { UCOUNT_RLIMIT_NPROC };

#define FIELD_OFFSET(type, field) __builtin_preserve_field_info(((type *)0)->field, 0)
#define FIELD_EXISTS(type, field) __builtin_preserve_field_info(((type *)0)->field, 2)
#define TYPE_SIZE(type) __builtin_preserve_type_info(*(type *)0, 1)
#define ENUMERATOR_EXISTS(type, name) __builtin_preserve_enum_value(*(type *)name, 0)
#define ENUMERATOR(type, name) ((u32)__builtin_preserve_enum_value(*(type *)name, 1))
#define ELEMENT(array, type, index) ((type *)((char *)(array) + (index) * TYPE_SIZE(type)))

// In nanoseconds since the boot.
INLINE u64 start_time_of(struct task_struct *task)
{
	// Linux 5.5 renamed it, and RHEL 8 has not.
	if (FIELD_EXISTS(struct task_struct___real_start, real_start_time))
		return READ((struct task_struct___real_start *)task, real_start_time);
	return READ(task, start_boottime);
}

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

#define CONTROLLER_OF(task, name)                                                              \
	({                                                                                     \
		struct css_set *set_ = READ(task, cgroups);                                    \
		void *group_ = NULL;                                                           \
		if (ENUMERATOR_EXISTS(enum cgroup_subsys_id, name)) {                          \
			u32 id_ = ENUMERATOR(enum cgroup_subsys_id, name);                     \
			bpf_probe_read_kernel(&group_, sizeof(group_), (void **)&set_->subsys + id_); \
		}                                                                              \
		group_;                                                                        \
	})

INLINE struct mem_cgroup *memory_cgroup_of(struct task_struct *task)
{
	return CONTROLLER_OF(task, memory_cgrp_id);
}

INLINE struct pids_cgroup *pids_cgroup_of(struct task_struct *task)
{
	return FIELD_EXISTS(struct pids_cgroup, limit.counter) ? CONTROLLER_OF(task, pids_cgrp_id) : NULL;
}

INLINE s64 tasks_in(struct pids_cgroup *group)
{
	return FIELD_EXISTS(struct pids_cgroup, limit.counter) ? READ(group, counter.counter) : 0;
}

INLINE s64 task_limit_of(struct pids_cgroup *group)
{
	return FIELD_EXISTS(struct pids_cgroup, limit.counter) ? READ(group, limit.counter) : 0;
}

// What RLIMIT_NPROC counts, which Linux 5.14 and 6.1 each moved; 0 if it is in none of these places.
INLINE u64 tasks_of_user(struct cred *credentials)
{
	if (FIELD_EXISTS(struct user_struct, processes)) {
		struct user_struct *user = READ(credentials, user);

		return READ(user, processes.counter);
	}
	if (ENUMERATOR_EXISTS(enum ucount_type, UCOUNT_RLIMIT_NPROC)) {
		struct ucounts *counts = READ(credentials, ucounts);
		u32 index = ENUMERATOR(enum ucount_type, UCOUNT_RLIMIT_NPROC);

		return READ(ELEMENT(&counts->ucount, atomic64_t, index), counter);
	}
	if (FIELD_EXISTS(struct ucounts, rlimit)) {
		struct ucounts *counts = READ(credentials, ucounts);

		return READ(counts, rlimit[0].counter);
	}
	return 0;
}

INLINE bool is_on_a_cpu(struct task_struct *task)
{
	u8 low_byte = 0;

	if (FIELD_EXISTS(struct task_struct___int_cpu, on_cpu))
		bpf_probe_read_kernel(&low_byte, 1,
				      (char *)task + FIELD_OFFSET(struct task_struct___int_cpu, on_cpu));
	return low_byte;
}

#define IS_X86 FIELD_EXISTS(struct pt_regs___x86, orig_ax)
#define IS_ARM64 FIELD_EXISTS(struct pt_regs___arm64, syscallno)
#define REGISTER(registers, x86, arm64)                                   \
	(IS_X86   ? (u64)READ((struct pt_regs___x86 *)(registers), x86) :     \
	 IS_ARM64 ? (u64)READ((struct pt_regs___arm64 *)(registers), arm64) : \
		    0)
#define X86_THREAD(task, field) (IS_X86 ? READ((struct task_struct___x86 *)(task), thread.field) : 0)
#define ARM64_THREAD(task, field) (IS_ARM64 ? READ((struct task_struct___arm64 *)(task), thread.field) : 0)

#define HAS_MAPLE_TREE FIELD_EXISTS(struct mm_struct, mm_mt)
#define MAPLE_ROOT(mm) READ((struct mm_struct *)(mm), mm_mt.ma_root)
#define MAPLE_PIVOTS FIELD_OFFSET(struct maple_range_64, pivot)
#define RED_BLACK_ROOT(mm) READ((struct mm_struct___rb *)(mm), mm_rb.rb_node)
#define RED_BLACK_NODE FIELD_OFFSET(struct vm_area_struct___rb, vm_rb)

INLINE u32 constraint_of(struct oom_control *control)
{
	return READ(control, constraint);
}
