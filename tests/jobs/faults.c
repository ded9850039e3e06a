// Ways to fault at a given address, in a library.
long read_at(long *address) { return *address; }
void write_at(long *address) { *address = 1; }
void jump_to(void (*address)(void)) { address(); }
