// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The running kernel's own headers, and what they leave out. HAS_* come from bcc/compiling.py.
#pragma once

// Its name before Linux 4.20.
#ifndef HAS_KERNEL_SIGINFO
#define kernel_siginfo siginfo
#endif

#include <linux/sched.h>
#include <linux/sched/signal.h>
#include <linux/sched/user.h>
#include <linux/cgroup.h>
#include <linux/fdtable.h>
#include <linux/fs_struct.h>
#include <linux/memcontrol.h>
#include <linux/mount.h>
#include <linux/oom.h>
#include <linux/pid_namespace.h>
#include <linux/shmem_fs.h>
#include <linux/user_namespace.h>
#include <net/inet_sock.h>

#if defined(CONFIG_GCC_PLUGIN_RANDSTRUCT) || defined(CONFIG_RANDSTRUCT)
#error "this kernel shuffles the fields of its structures"
#endif

// The beginnings of two structures that are private to the kernel's sources.
struct mount {
	struct hlist_node mnt_hash;
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
};

struct pids_cgroup {
	struct cgroup_subsys_state css;
	atomic64_t counter, limit;
};

// Names that the probes use for something else.
#define current_task probed_task
