// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The fields that differ between kernels, by what their headers have. libbpf_kernel.h answers the
// same questions from BTF.
#pragma once

#define FIELD_OFFSET(type, field) __builtin_offsetof(type, field)
#define ELEMENT(array, type, index) ((type *)(array) + (index))

INLINE u64 start_time_of(struct task_struct *task)
{
#ifdef HAS_REAL_START_TIME
	return READ(task, real_start_time);
#else
	return READ(task, start_boottime);
#endif
}

INLINE s64 rss_counter(struct mm_struct *mm, const int index)
{
#ifdef HAS_ATOMIC_RSS
	return READ(mm, rss_stat.count[index].counter);
#else
	return READ(mm, rss_stat[index].count);
#endif
}

INLINE struct kernfs_node *kernfs_parent_of(struct kernfs_node *node)
{
#ifdef HAS_KERNFS_PARENT_UNDER_RCU
	return READ(node, __parent);
#else
	return READ(node, parent);
#endif
}

INLINE struct mem_cgroup *memory_cgroup_of(struct task_struct *task)
{
	struct css_set *set = READ(task, cgroups);

	return (void *)READ(set, subsys[memory_cgrp_id]);
}

INLINE struct pids_cgroup *pids_cgroup_of(struct task_struct *task)
{
#ifdef CONFIG_CGROUP_PIDS
	struct css_set *set = READ(task, cgroups);

	return (void *)READ(set, subsys[pids_cgrp_id]);
#else
	return NULL;
#endif
}

INLINE s64 tasks_in(struct pids_cgroup *group)
{
	return READ(group, counter.counter);
}

INLINE s64 task_limit_of(struct pids_cgroup *group)
{
	return READ(group, limit.counter);
}

// What RLIMIT_NPROC counts.
INLINE u64 tasks_of_user(const struct cred *credentials)
{
#if defined(HAS_USER_PROCESSES)
	struct user_struct *user = READ(credentials, user);

	return READ(user, processes.counter);
#elif defined(HAS_UCOUNT_RLIMITS)
	struct ucounts *counts = READ(credentials, ucounts);

	return READ(counts, rlimit[UCOUNT_RLIMIT_NPROC].counter);
#else
	struct ucounts *counts = READ(credentials, ucounts);

	return READ(counts, ucount[UCOUNT_RLIMIT_NPROC].counter);
#endif
}

INLINE bool is_on_a_cpu(struct task_struct *task)
{
#ifdef CONFIG_SMP
	return READ(task, on_cpu);
#else
	return 0;
#endif
}

#ifdef HAS_OOM_CONSTRAINT
#define constraint_of(control) READ(control, constraint)
#else
#define constraint_of(control) CONSTRAINT_UNKNOWN
#endif

#if defined(CONFIG_X86_64)
#define IS_X86 1
#define REGISTER(registers, x86, arm64) ((u64)READ((struct pt_regs *)(registers), x86))
#define X86_THREAD(task, field) READ((struct task_struct *)(task), thread.field)
#define ARM64_THREAD(task, field) 0
#elif defined(CONFIG_ARM64)
#define IS_X86 0
#define REGISTER(registers, x86, arm64) ((u64)READ((struct pt_regs *)(registers), arm64))
#define X86_THREAD(task, field) 0
#define ARM64_THREAD(task, field) READ((struct task_struct *)(task), thread.field)
#else
#error "the probes know only x86-64 and arm64"
#endif

#ifdef HAS_RED_BLACK_MAPPINGS
#define HAS_MAPLE_TREE 0
#define MAPLE_ROOT(mm) 0
#define MAPLE_PIVOTS 0
#define RED_BLACK_ROOT(mm) READ((struct mm_struct *)(mm), mm_rb.rb_node)
#define RED_BLACK_NODE FIELD_OFFSET(struct vm_area_struct, vm_rb)
#else
#define HAS_MAPLE_TREE 1
#define MAPLE_ROOT(mm) READ((struct mm_struct *)(mm), mm_mt.ma_root)
#define MAPLE_PIVOTS FIELD_OFFSET(struct maple_range_64, pivot)
#define RED_BLACK_ROOT(mm) NULL
#define RED_BLACK_NODE 0
#endif
