// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// What each processor says of a thread's latest fault.
#pragma once

enum { X86_PAGE_FAULT = 14, X86_WRITE = 1 << 1, X86_FETCH = 1 << 4 };
// The classes of exception in arm64's syndrome register, and the details of a data abort.
enum { INSTRUCTION_ABORT = 0x20, MISALIGNED_JUMP = 0x22, DATA_ABORT = 0x24 };
enum { ARM64_WRITE = 1 << 6, CACHE_MAINTENANCE = 1 << 8 };

SUBPROGRAM(u32, faulting_access, u64 task)
{
	u64 error = X86_THREAD(task, error_code), syndrome = ARM64_THREAD(task, fault_code);
	u32 class = syndrome >> 26 & 0x3F;

	if (X86_THREAD(task, trap_nr) == X86_PAGE_FAULT)
		return error & X86_FETCH ? ACCESS_EXECUTE : error & X86_WRITE ? ACCESS_WRITE : ACCESS_READ;
	if (class == INSTRUCTION_ABORT || class == MISALIGNED_JUMP)
		return ACCESS_EXECUTE;
	if (class == DATA_ABORT && !(syndrome & CACHE_MAINTENANCE))
		return syndrome & ARM64_WRITE ? ACCESS_WRITE : ACCESS_READ;
	return ACCESS_UNKNOWN;
}

// arm64 ignores the top byte of a user address, which is one whose bit 55 is clear.
INLINE u64 without_tag(u64 address)
{
	return IS_X86 ? address : address & (s64)(address << 8) >> 8;
}
