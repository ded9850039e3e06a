// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Turns an instruction's position into a line, by each of CPython's three table formats.
// It is done here because the tables are too large to send, and gone when user space wakes.
#pragma once

#define WORDS_IN_BLOCK 64
#define MAX_BLOCKS 256
#define NO_LINE -1

enum { FORMAT_3_9, FORMAT_3_10, FORMAT_3_11 };
enum { CODE_ONE_LINE = 10, CODE_NO_COLUMNS = 13, CODE_NO_LOCATION = 15 };

// Volatile, so that the verifier forgets the values and its loop states merge.
struct line_search {
	volatile u64 cursor, bytes_left;
	volatile s64 words_allowed; // for one whole stack, since interrupts are off meanwhile
	volatile s32 format, target, covered, line;
	volatile u32 has_no_line, found;
	volatile u32 in_number, number, number_bits;
};

PER_CPU_SLOT(line_scratch, struct line_search);

// Pairs of an instruction step and a line step.
INLINE void take_pair(struct line_search *search, u8 instructions, s8 lines)
{
	search->covered += instructions;
	if (search->format == FORMAT_3_9) {
		if (search->covered > search->target)
			search->found = 1;
		else
			search->line += lines;
		return;
	}
	search->has_no_line = lines == -128;
	if (lines != -128)
		search->line += lines;
	if (search->covered > search->target)
		search->found = 1;
}

// Entries of any length; only the first byte of each has its top bit set.
INLINE void take_location_byte(struct line_search *search, u8 byte)
{
	if (byte & 0x80) {
		u8 code = byte >> 3 & 15;

		if (search->covered > search->target) {
			search->found = 1;
			return;
		}
		search->covered += (byte & 7) + 1;
		search->has_no_line = code == CODE_NO_LOCATION;
		search->in_number = code >= CODE_NO_COLUMNS;
		search->number = search->number_bits = 0;
		if (code >= CODE_ONE_LINE && code < CODE_NO_COLUMNS)
			search->line += code - CODE_ONE_LINE;
	} else if (search->in_number) {
		u32 number = search->number | (byte & 63) << (search->number_bits & 31);

		search->number = number;
		search->number_bits += 6;
		if (!(byte & 64)) {
			search->in_number = 0;
			search->line += number & 1 ? -(number >> 1) : number >> 1;
		}
	}
}

// These two return zero when the search is over.
SUBPROGRAM(int, search_word, void)
{
	struct line_search *search = SLOT(line_scratch);

	if (!search || --search->words_allowed < 0)
		return 0;

	u64 word = user_word(search->cursor);

	if (word == UNREADABLE)
		return 0;
	search->cursor += sizeof(word);
#pragma nounroll
	for (int index = 0; index < 8; index++, word >>= 8) {
		if (!search->bytes_left)
			search->found = search->format == FORMAT_3_9 || search->covered > search->target;
		if (search->found || !search->bytes_left)
			return 0;
		if (search->format == FORMAT_3_11)
			take_location_byte(search, word);
		else if (!(index & 1))
			take_pair(search, word, word >> 8);
		search->bytes_left--;
		if (search->found)
			return 0;
	}
	return 1;
}

SUBPROGRAM(int, search_block, void)
{
#pragma nounroll
	for (int count = 0; count < WORDS_IN_BLOCK; count++)
		if (!search_word())
			return 0;
	return 1;
}

// `position` is as CPython keeps it: in bytes for 3.9, in instructions since.
SUBPROGRAM(s32, line_of, u32 pid, u64 code, s32 position)
{
	struct interpreter *python = LOOKUP(interpreters, &pid);
	struct line_search *search = SLOT(line_scratch);

	if (!python || !search)
		return NO_LINE;

	struct python_layout *layout = &python->layout;
	u64 table = user_word(code + layout->code_lines);

	search->line = user_word(code + layout->code_first_line);
	if (position < 0)
		return search->line;
	search->format = layout->line_format;
	search->target = layout->line_format == FORMAT_3_10 ? 2 * position : position;
	search->cursor = table + layout->bytes_data;
	search->bytes_left = user_word(table + layout->bytes_size);
	search->covered = search->has_no_line = search->found = search->in_number = 0;
	if (search->bytes_left == UNREADABLE)
		return NO_LINE;
#pragma nounroll
	for (int count = 0; count < MAX_BLOCKS; count++)
		if (!search_block())
			break;
	return search->found && !search->has_no_line ? search->line : NO_LINE;
}
