// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// Keeps the end of what a watched process writes to stdout and stderr, wherever those lead. What
// it writes to a log of its own counts as stderr.
// Nothing is sent: user space reads an entry when it needs it, and deletes it at the exit. When the
// table is half full, it moves the entries that were written longest ago into its own memory.

#define STDOUT 1
#define STDERR 2
#define MARK_INTERVAL (SECOND / 500)
#define MAX_VECTORS LOOP_BOUND(16, 4)
#define TRACEBACK_WORD WORD('T', 'r', 'a', 'c', 'e', 'b', 'a', 'c')
#define FRAME_WORD WORD(' ', ' ', 'F', 'i', 'l', 'e', ' ', '"')
#define BEFORE_A_TRACEBACK 64 // the first line of a copy is not used
#define BETWEEN_CLEARINGS (SECOND / 20)
#define SHORTEST_TRACEBACK 32
#define COUNTER_SIZE 8 // what wakes an event loop
#define WRITING_A_TRACEBACK (SECOND / 4)

HASH_MAP(outputs, struct process_key, struct output, 256);
GLOBAL_SLOT(no_output, struct output);

// Where "Traceback" starts, after a rank's prefix or a pickle's; -1 if it does not.
SUBPROGRAM(int, traceback_offset, u64 address, u64 size)
{
	u64 words[SHORTEST_TRACEBACK / 8];

	if (size < sizeof(words) || bpf_probe_read_user(words, sizeof(words), (void *)address))
		return -1;
#pragma unroll
	for (int offset = 0; offset < 24; offset++) {
		int shift = offset % 8 * 8;
		u64 above = shift ? words[offset / 8 + 1] << (64 - shift) % 64 : 0;

		if ((words[offset / 8] >> shift | above) == TRACEBACK_WORD)
			return offset;
	}
	return -1;
}

// Returns how much it took.
SUBPROGRAM(u64, keep_piece, u64 start, u64 pid_and_stream, u64 address, u64 size)
{
	struct process_key key = { start, pid_and_stream, pid_and_stream >> 32 };
	struct output *output = LOOKUP(outputs, &key);

	if (!output)
		return size;

	u64 position = output->written & (OUTPUT_SIZE - 1), room = OUTPUT_SIZE - position;

	size = size < room ? size : room;
	OPAQUE(size);
	size &= 2 * OUTPUT_SIZE - 1;
	OPAQUE(size);
	if (size > OUTPUT_PIECE)
		size = OUTPUT_PIECE;
	output->written += size;
	bpf_probe_read_user(output->bytes + position, size, (void *)address);
	return size;
}

// Notes when the next bytes were written, and by what.
INLINE void mark(struct output *output, struct process_key *key, bool begins_traceback)
{
	u64 now = bpf_ktime_get_ns();

	if (!begins_traceback && now - output->marks[(output->marks_made - 1) & (OUTPUT_MARKS - 1)].time < MARK_INTERVAL)
		return;

	struct output_mark made = { now, output->written, script_state(key->pid, key->start) };

	output->marks[output->marks_made++ & (OUTPUT_MARKS - 1)] = made;
}

SUBPROGRAM(int, keep_bytes, u64 start, u64 pid_and_stream, u64 address, u64 size)
{
	LOOP_OF_CALLS
	for (int count = 0; count <= OUTPUT_SIZE / OUTPUT_PIECE; count++) {
		STOP_UNLESS(size);

		u64 taken = keep_piece(start, pid_and_stream, address, size);

		address += taken;
		size -= taken;
	}
	return 0;
}

INLINE bool outputs_fill(const int quarters)
{
	struct settings *config = SLOT(settings);
	struct usage *used = SLOT(usage);

	return config && used && used->outputs - config->outputs_removed >= config->most_outputs * quarters >> 2;
}

INLINE void count_output(const s64 change)
{
	struct usage *used = SLOT(usage);

	if (used)
		__sync_fetch_and_add(&used->outputs, change);
}

INLINE bool is_rank_or_launcher(struct process_key *process)
{
	if (LOOKUP(priority, process))
		return 1;
	return LOOKUP(newcomers, process) != NULL;
}

// Makes an entry, as a copy of that of `source` or else empty.
SUBPROGRAM(int, add_output, u64 start, u32 pid, u32 stream, u32 source)
{
	struct process_key process = { start, pid }, from = { start, pid, source }, key = { start, pid, stream };
	struct output *content = source ? LOOKUP(outputs, &from) : SLOT(no_output);
	struct watch *watch = LOOKUP(watched, &pid);

	if (!watch || !content)
		return 0;
	if (source && !DELETE(outputs, &key))
		count_output(-1);

	// An entry outlives its process until user space reads it, so a few relatives can leave many.
	bool has_room = !outputs_fill(2) || (!outputs_fill(3) && (!watch->head || has_few_relatives(watch))) ||
			is_rank_or_launcher(&process);

	if (has_room && !INSERT(outputs, &key, content))
		count_output(1);
	else if (!LOOKUP(outputs, &key))
		watch->omitted |= OMITTED_OUTPUT;
	return 0;
}

// Has the stream copied before `size` more bytes overwrite its last traceback.
INLINE void protect_traceback(struct output *output, struct process_key *key, u64 address, u64 size,
			      bool begins_traceback)
{
	u64 word = 0;

	if (output->save_before && output->written + size > output->save_before) {
		output->save_before = 0;
		add_output(key->start, key->pid, key->stream + SAVED_COPY, key->stream);
	}
	if (begins_traceback)
		output->save_before = output->written + OUTPUT_SIZE - BEFORE_A_TRACEBACK;
	// A traceback that is longer than the buffer needs its end kept.
	else if (!output->save_before && !bpf_probe_read_user(&word, sizeof(word), (void *)address) && word == FRAME_WORD)
		output->save_before = output->written + OUTPUT_SIZE / 2;
}

SUBPROGRAM(int, keep_output, u64 start, u32 pid, u32 stream, u64 address, u64 size)
{
	struct process_key key = { start, pid, stream };
	u64 pid_and_stream = (u64)stream << 32 | pid;

	if (!LOOKUP(outputs, &key))
		add_output(start, pid, stream, 0);

	struct output *output = LOOKUP(outputs, &key);

	if (!output)
		return 0;

	bool is_traceback = traceback_offset(address, size) >= 0;
	// Of a long write both ends are kept, or a long message would push out its own exception.
	// stdout can be a stream of data, so little is copied of that.
	u64 head = stream == STDOUT ? 512 : is_traceback ? 10240 : 4096;
	u64 tail = stream == STDOUT ? 512 : is_traceback ? 5120 : 4096;

	protect_traceback(output, &key, address, size < head + tail ? size : head + tail + 1, is_traceback);
	mark(output, &key, is_traceback);
	if (size <= head + tail)
		return keep_bytes(start, pid_and_stream, address, size);
	keep_bytes(start, pid_and_stream, address, head);
	// Reading nothing leaves a NUL, which marks the gap.
	keep_piece(start, pid_and_stream, 0, 1);
	return keep_bytes(start, pid_and_stream, address + size - tail, tail);
}

// What an earlier program wrote says nothing of how the next one ends.
INLINE void forget_errors(struct process_key *process)
{
	struct process_key key = { process->start, process->pid, STDERR };

	if (!DELETE(outputs, &key))
		count_output(-1);
	key.stream += SAVED_COPY;
	if (!DELETE(outputs, &key))
		count_output(-1);
}

INLINE void ask_for_room_if_crowded(void *ctx, struct process_key *key)
{
	struct usage *used = SLOT(usage);

	if (!used || !outputs_fill(2))
		return;

	struct header event = new_header(OUTPUTS_CROWDED, key);

	if (event.time - used->crowded_time > BETWEEN_CLEARINGS && !OUTPUT(ctx, &event, sizeof(event)))
		used->crowded_time = event.time;
}

INLINE bool is_named_log(struct file *file)
{
	struct dentry *entry = READ(file, f_path.dentry);
	u32 length = READ(entry, d_name.len), ending = 0;

	if (length > sizeof(ending))
		bpf_probe_read_kernel(&ending, sizeof(ending), READ(entry, d_name.name) + length - sizeof(ending));
	return ending == WORD('.', 'l', 'o', 'g', 0, 0, 0, 0);
}

// What multiprocessing sends through its pipes starts with a length, whose first byte is 0.
INLINE bool may_be_text(u64 address)
{
	u8 first = 0;

	bpf_probe_read_user(&first, sizeof(first), (void *)address);
	return first;
}

// Every write on the node comes here, so each read is put off until it is needed.
INLINE void note_write(void *ctx, u64 registers, u64 size)
{
	u32 descriptor = SYSCALL_ARGUMENT_1(registers);
	bool is_stream = descriptor == STDOUT || descriptor == STDERR;
	struct process_key key;

	if (!is_stream && size <= COUNTER_SIZE)
		return;

	struct watch *watch = find_watch(current_task(), &key);

	if (!watch)
		return;

	u64 address = ARGUMENT_2(registers);

	if (!is_stream && !may_be_text(address))
		return;
	ask_for_room_if_crowded(ctx, &key);
	if (is_stream) {
		keep_output(key.start, key.pid, descriptor, address, size);
		return;
	}

	struct file *file = file_of(current_task(), descriptor);
	u64 now = bpf_ktime_get_ns();
	// A child of torch.multiprocessing.spawn prints nothing, but saves its traceback in a file.
	int offset = traceback_offset(address, size);

	if (offset >= 0 && is_regular(file)) {
		watch->traceback_file = (u64)file;
		watch->traceback_time = now;
	} else {
		bool continues = (u64)file == watch->traceback_file && now - watch->traceback_time < WRITING_A_TRACEBACK;

		if (!continues && !is_named_log(file))
			return;
		offset = 0;
	}
	keep_output(key.start, key.pid, STDERR, address + offset, size - offset);
}

// The C library writes its own last words this way.
INLINE void note_vector_write(void *ctx, u64 registers, u64 size)
{
	u32 descriptor = SYSCALL_ARGUMENT_1(registers);
	struct process_key key;

	if ((descriptor != STDOUT && descriptor != STDERR) || !find_watch(current_task(), &key))
		return;
	ask_for_room_if_crowded(ctx, &key);

	u64 vectors = ARGUMENT_2(registers), count = ARGUMENT_3(registers);

	LOOP_OF_CALLS
	for (int index = 0; index < MAX_VECTORS; index++) {
		STOP_UNLESS(size && index < count);

		struct { u64 address, size; } piece;

		if (bpf_probe_read_user(&piece, sizeof(piece), (void *)vectors + index * sizeof(piece)))
			return;
		piece.size = piece.size < size ? piece.size : size;
		keep_output(key.start, key.pid, descriptor, piece.address, piece.size);
		size -= piece.size;
	}
}
