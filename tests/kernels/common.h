// The fields that the probes read and that all kernels in this folder declare alike, on x86-64.
// Names, nesting and types are the kernels'; offsets are not. RHEL's come from the sources of
// AlmaLinux's builds, and Ubuntu's from DepSurf's listings of its kernels.

#define CONFIG_X86_64 1
#define CONFIG_SMP 1
#define CONFIG_CGROUP_PIDS 1

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef int s32;
typedef long long s64;
typedef _Bool bool;

typedef struct { int counter; } atomic_t;
typedef struct { s64 counter; } atomic64_t;
typedef atomic64_t atomic_long_t;
typedef struct { u32 val; } kuid_t;
typedef struct { u32 val; } kgid_t;
typedef struct { unsigned long sig[1]; } sigset_t;
typedef struct { unsigned long pgd; } pgd_t;
struct hlist_node { struct hlist_node *next, **pprev; };

struct ns_common { unsigned int inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { unsigned int level; struct upid numbers[1]; };

struct qstr {
	union {
		struct { u32 hash, len; };
		u64 hash_len;
	};
	const unsigned char *name;
};
struct dentry { struct dentry *d_parent; struct qstr d_name; };
struct vfsmount { struct dentry *mnt_root; };
struct path { struct vfsmount *mnt; struct dentry *dentry; };
struct fs_struct { struct path root, pwd; };
struct shmem_sb_info { unsigned long max_blocks; };
struct super_block { unsigned long s_blocksize, s_magic; void *s_fs_info; };
struct inode { u16 i_mode; struct super_block *i_sb; unsigned long i_ino; s64 i_size; };
struct file { struct path f_path; struct inode *f_inode; unsigned int f_mode; };
struct fdtable { unsigned int max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };

struct rb_node { unsigned long __rb_parent_color; struct rb_node *rb_right, *rb_left; };
struct rb_root { struct rb_node *rb_node; };
struct percpu_counter { s64 count; };

enum cgroup_subsys_id { cpuset_cgrp_id, memory_cgrp_id = 4, pids_cgrp_id = 10, CGROUP_SUBSYS_COUNT = 12 };
struct kernfs_node { struct kernfs_node *parent; const char *name; };
struct cgroup { struct kernfs_node *kn; };
struct cgroup_subsys_state { struct cgroup *cgroup; struct cgroup_subsys_state *parent; };
struct css_set { struct cgroup_subsys_state *subsys[CGROUP_SUBSYS_COUNT]; struct cgroup *dfl_cgrp; };
struct page_counter { atomic_long_t usage; unsigned long max; };
struct mem_cgroup { struct cgroup_subsys_state css; struct page_counter memory; };
enum oom_constraint { CONSTRAINT_NONE, CONSTRAINT_CPUSET, CONSTRAINT_MEMORY_POLICY, CONSTRAINT_MEMCG };
struct oom_control { struct mem_cgroup *memcg; const int order; enum oom_constraint constraint; };

struct sigaction { void (*sa_handler)(int); };
struct k_sigaction { struct sigaction sa; };
struct sighand_struct { struct k_sigaction action[64]; };
struct rlimit { unsigned long rlim_cur, rlim_max; };
struct task_cputime_atomic { atomic64_t utime, stime; };
struct thread_group_cputimer { struct task_cputime_atomic cputime_atomic; };
struct signal_struct {
	atomic_t live;
	int group_exit_code;
	unsigned int flags;
	struct thread_group_cputimer cputimer;
	struct pid *tty_old_pgrp;
	unsigned long maxrss;
	struct rlimit rlim[16];
};
union __sifields { struct { void *_addr; } _sigfault; };
struct kernel_siginfo {
	struct { int si_signo, si_errno, si_code; union __sifields _sifields; };
};

struct pt_regs { unsigned long r9, r8, ax, cx, dx, si, di, orig_ax, ip, sp; };
struct thread_struct { unsigned long fsbase, trap_nr, error_code; };

struct sock_common {
	union { struct { u32 skc_daddr, skc_rcv_saddr; }; };
	union { struct { u16 skc_dport, skc_num; }; };
};
struct sock { struct sock_common __sk_common; int sk_err; };
struct inet_sock { struct sock sk; u16 inet_sport; };

// In no header that is installed.
#ifndef ONLY_HEADERS
struct mount {
	struct hlist_node mnt_hash;
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
};
struct pids_cgroup { struct cgroup_subsys_state css; atomic64_t counter, limit; };
#endif

// The common parts of the structures that differ.
#define TASK_FIELDS                                      \
	void *stack;                                     \
	int *clear_child_tid;                            \
	unsigned int flags;                              \
	int on_cpu, exit_code, pdeath_signal, pid, tgid; \
	struct mm_struct *mm;                            \
	struct task_struct *real_parent, *group_leader;  \
	struct pid *thread_pid;                          \
	const struct cred *real_cred;                    \
	char comm[16];                                   \
	struct fs_struct *fs;                            \
	struct files_struct *files;                      \
	struct signal_struct *signal;                    \
	struct sighand_struct *sighand;                  \
	sigset_t blocked, real_blocked;                  \
	struct css_set *cgroups;                         \
	struct thread_struct thread
#define MM_FIELDS                                                          \
	pgd_t *pgd;                                                        \
	int map_count;                                                     \
	unsigned long hiwater_rss, total_vm, locked_vm;                    \
	atomic64_t pinned_vm;                                              \
	unsigned long start_stack, arg_start, arg_end, env_start, env_end; \
	struct file *exe_file
#define AREA_FIELDS unsigned long vm_start, vm_end, vm_pgoff; struct file *vm_file
#define CRED_FIELDS kuid_t uid, euid; kgid_t gid, egid; struct user_struct *user
// Puts the count of a user's tasks at an offset that a test can recognise.
#define BEFORE_THE_COUNT char others[COUNT_OFFSET]
