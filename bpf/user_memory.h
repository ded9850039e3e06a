// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Reads the current process's memory without a page fault, which a probe cannot take.
//
// NUMA balancing makes pages inaccessible in order to see who touches them. They are still in RAM,
// so on x86-64 they are found in the page tables and read through the kernel's direct map.
#pragma once

#define UNREADABLE (~0ULL)
#define SMALL_PAGE 4096
#define ENTRY_PRESENT 0x1
#define ENTRY_HUGE 0x80
#define ENTRY_INACCESSIBLE 0x100
// Stops short of the bit that marks encrypted memory.
#define ENTRY_FRAME 0x3FFFFFFFF000ULL
#define FOUR_LEVEL_KERNEL_START 0xFFFF800000000000ULL
#define MAX_USER_COPY 511

// Where the kernel can read a user address that NUMA balancing has hidden; else 0.
SUBPROGRAM(u64, hidden_page_address, u64 address)
{
	struct settings *config = SLOT(settings);
	struct mm_struct *mm = READ(current_task(), mm);
	u64 table = (u64)READ(mm, pgd), direct_map = 0;

	if (!config || !IS_X86)
		return 0;
	if (bpf_probe_read_kernel(&direct_map, sizeof(direct_map), (void *)config->direct_map_symbol))
		return 0;

	int top = direct_map < FOUR_LEVEL_KERNEL_START ? 48 : 39;

	// The address is the job's to choose, and must not lead into the kernel's half.
	if (address >> (top + 8))
		return 0;
	for (int shift = top; shift >= 12; shift -= 9) {
		u64 entry = 0, within = (1ULL << shift) - 1;

		bpf_probe_read_kernel(&entry, sizeof(entry), (u64 *)table + (address >> shift & 511));
		if (shift == 12 || entry & ENTRY_HUGE) {
			if ((entry & (ENTRY_PRESENT | ENTRY_INACCESSIBLE)) != ENTRY_INACCESSIBLE)
				return 0;
			// Such an entry holds its frame inverted, as a defence against L1TF.
			return direct_map + (~entry & ENTRY_FRAME & ~within) + (address & within);
		}
		if (!(entry & ENTRY_PRESENT))
			return 0;
		table = direct_map + (entry & ENTRY_FRAME);
	}
	return 0;
}

// Nonzero on failure. The range lies within one page.
INLINE long read_in_page(void *to, u32 size, u64 address)
{
	int failure = bpf_probe_read_user(to, size, (void *)address);

	if (!failure || !CALLS_ARE_VERIFIED_ONCE)
		return failure;

	u64 hidden = hidden_page_address(address);

	// Without a hidden page, a fault on another CPU may just have made it accessible again.
	return hidden ? bpf_probe_read_kernel(to, size, (void *)hidden) :
			bpf_probe_read_user(to, size, (void *)address);
}

// From the address to the end of its aligned word, so also any smaller field.
SUBPROGRAM(u64, user_word, u64 address)
{
	u64 word;

	return read_in_page(&word, sizeof(word), address & ~7ULL) ? UNREADABLE :
								    word >> (address & 7) * 8;
}

// `to` needs room for twice MAX_USER_COPY, as the verifier sees it.
INLINE long read_across_pages(u8 *to, u64 size, u64 address)
{
	u64 room = SMALL_PAGE - (address & (SMALL_PAGE - 1));
	u64 first = size < room ? size : room, rest = size - first;

	OPAQUE(first);
	OPAQUE(rest);
	first &= MAX_USER_COPY;
	rest &= MAX_USER_COPY;
	return read_in_page(to, first, address) || (rest && read_in_page(to + first, rest, address + first));
}
