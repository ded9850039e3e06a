// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Ways through the kernel's structures that are the same whichever loader says where fields lie.
#pragma once

// Stops the compiler from dropping a bound that the verifier needs to see.
#define OPAQUE(value) asm volatile("" : "+r"(value))
#define LOOP_BOUND(usual, modest) (CALLS_ARE_VERIFIED_ONCE ? (usual) : (modest))

#define SYSCALL_NUMBER(registers) REGISTER(registers, orig_ax, syscallno)
#define SYSCALL_ARGUMENT_1(registers) REGISTER(registers, di, orig_x0)
#define SYSCALL_ARGUMENT_5(registers) REGISTER(registers, r8, regs[4])
// The same for system calls and for functions.
#define ARGUMENT_1(registers) REGISTER(registers, di, regs[0])
#define ARGUMENT_2(registers) REGISTER(registers, si, regs[1])
#define ARGUMENT_3(registers) REGISTER(registers, dx, regs[2])
// Only for functions.
#define ARGUMENT_4(registers) REGISTER(registers, cx, regs[3])
#define ARGUMENT_5(registers) REGISTER(registers, r8, regs[4])
#define ARGUMENT_6(registers) REGISTER(registers, r9, regs[5])
#define ARM64_ARGUMENT_7(registers) REGISTER(registers, sp, regs[6])
#define RETURN_VALUE(registers) REGISTER(registers, ax, regs[0])
#define STACK_POINTER(registers) REGISTER(registers, sp, sp)
#define INSTRUCTION_POINTER(registers) REGISTER(registers, ip, pc)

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

INLINE struct rlimit *limit_of(struct task_struct *task, const int resource)
{
	struct signal_struct *group = READ(task, signal);

	return ELEMENT(&group->rlim, struct rlimit, resource);
}

#define MAX_TREE_DEPTH 48
enum { MAPLE_LEAF = 1, MAPLE_RANGE, MAPLE_RANGE_WITH_GAPS };

// One step down the tree of mappings, which Linux 6.1 changed from red-black to maple.
SUBPROGRAM(u64, maple_child, u64 tagged, u64 address)
{
	if (!HAS_MAPLE_TREE)
		return 0;

	bool with_gaps = (tagged >> 3 & 15) == MAPLE_RANGE_WITH_GAPS;
	u64 *pivots = (u64 *)((tagged & ~0xFFULL) + MAPLE_PIVOTS);
	u64 *slots = pivots + (with_gaps ? 9 : 15), child = 0;
	u32 index = 0;

	for (; index < 15 && !(with_gaps && index == 9); index++) {
		u64 last = 0;

		bpf_probe_read_kernel(&last, sizeof(last), pivots + index);
		if (address <= last || (index && !last))
			break;
	}
	bpf_probe_read_kernel(&child, sizeof(child), slots + index);
	return child;
}

// Without the lock, so the caller checks that the result holds the address.
SUBPROGRAM(u64, nearest_mapping, u64 mm, u64 address)
{
	if (HAS_MAPLE_TREE) {
		u64 node = (u64)MAPLE_ROOT(mm);

		for (int depth = 0; node && depth < 8; depth++) {
			u64 child = maple_child(node, address);

			if ((node >> 3 & 15) == MAPLE_LEAF)
				return child;
			node = child;
		}
		return 0;
	}

	struct rb_node *node = RED_BLACK_ROOT(mm);

	BRANCHING_LOOP
	for (int depth = 0; depth < MAX_TREE_DEPTH; depth++) {
		STOP_UNLESS(node);

		struct vm_area_struct *area = (void *)((char *)node - RED_BLACK_NODE);

		if (address < READ(area, vm_start))
			node = READ(node, rb_left);
		else if (address >= READ(area, vm_end))
			node = READ(node, rb_right);
		else
			return (u64)area;
	}
	return 0;
}
