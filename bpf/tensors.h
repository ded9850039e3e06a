// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The size of a PyTorch tensor. Its fields move between releases, so they are found by their shape:
// the number of dimensions, five sizes, five strides, an offset, the number of elements, the type.
#pragma once

#define FIRST_SHAPE_WORD 6
#define LAST_SHAPE_WORD 10
#define INLINE_DIMENSIONS 5
// The log2 of each c10::ScalarType's size, one hex digit each, from the right.
#define SCALAR_TYPE_SIZES 0x1200043232132100ULL

struct tensor_shape {
	u64 dimensions, sizes[INLINE_DIMENSIONS], strides[INLINE_DIMENSIONS], offset, elements;
	u16 type;
};

SUBPROGRAM(u64, size_if_shape, u64 address)
{
	struct tensor_shape shape;
	u64 elements = 1;

	if (bpf_probe_read_user(&shape, sizeof(shape), (void *)address) ||
	    shape.dimensions > INLINE_DIMENSIONS || shape.type > 15)
		return UNKNOWN_SIZE;
	BRANCHING_LOOP
	for (int axis = 0; axis < INLINE_DIMENSIONS; axis++)
		if (axis < shape.dimensions)
			elements *= shape.sizes[axis];
	if (!elements || elements != shape.elements)
		return UNKNOWN_SIZE;
	return elements << (SCALAR_TYPE_SIZES >> 4 * shape.type & 15);
}

// Of the first in a std::vector<at::Tensor>. Unknown unless exactly one place fits.
SUBPROGRAM(u64, size_of_first_tensor, u64 vector)
{
	u64 first = user_word(vector), size = UNKNOWN_SIZE;

	if (first == user_word(vector + 8))
		return UNKNOWN_SIZE;

	u64 tensor = user_word(first);

	BRANCHING_LOOP
	for (int word = FIRST_SHAPE_WORD; word <= LAST_SHAPE_WORD; word++) {
		u64 found = size_if_shape(tensor + 8 * word);

		if (found != UNKNOWN_SIZE && size != UNKNOWN_SIZE && found != size)
			return UNKNOWN_SIZE;
		if (found != UNKNOWN_SIZE)
			size = found;
	}
	return size;
}
