// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Reads the current process's memory without a page fault, which a probe cannot take.
//
// NUMA balancing makes pages inaccessible in order to see who touches them. They are still in RAM,
// so they are found in the page tables and read through the kernel's direct map.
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
#define ARM64_LEVELS 4
#define ARM64_FRAME 0xFFFFFFFFF000ULL
// The lowest two bits of an entry. A hidden page has only lost its valid bit.
enum { ARM64_HIDDEN_PAGE = 2, ARM64_TABLE = 3 };

INLINE u64 hidden_on_x86(u64 address, u64 table, u64 direct_map)
{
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

// For addresses of 48 bits, as on Grace, or 47. The direct map begins with `start_of_ram`, in the
// lower half of the kernel's addresses, so the table's own address tells how many bits there are.
// Huge pages are left out: hidden, they look much like ones that are being moved.
INLINE u64 hidden_on_arm64(u64 address, u64 table, u64 start_of_ram, u64 page_size)
{
	u64 bits = 48 - (table >> 47 & 1), direct_map = ~0ULL << bits;
	u64 page_bits = page_size == 1 << 16 ? 16 : page_size == 1 << 14 ? 14 : 12;

	if (table >> (bits - 1) != direct_map >> (bits - 1) || address >> bits)
		return 0;
	BRANCHING_LOOP
	for (int level = ARM64_LEVELS - 1; level >= 0; level--) {
		u64 entry = 0, shift = page_bits + level * (page_bits - 3);

		if (shift >= bits)
			continue;
		bpf_probe_read_kernel(&entry, sizeof(entry), (u64 *)table + (address >> shift & (page_size / 8 - 1)));
		if ((entry & 3) != (level ? ARM64_TABLE : ARM64_HIDDEN_PAGE))
			return 0;
		table = ((entry & ARM64_FRAME & -page_size) - start_of_ram) | direct_map;
	}
	return table + (address & (page_size - 1));
}

// Where the kernel can read a user address that NUMA balancing has hidden; else 0.
SUBPROGRAM(u64, hidden_page_address, u64 address)
{
	struct settings *config = SLOT(settings);
	struct mm_struct *mm = READ(current_task(), mm);
	u64 table = (u64)READ(mm, pgd), base = 0;

	if (!config || bpf_probe_read_kernel(&base, sizeof(base), (void *)config->direct_map_symbol))
		return 0;
	return IS_X86 ? hidden_on_x86(address, table, base) : hidden_on_arm64(address, table, base, config->page_size);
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
