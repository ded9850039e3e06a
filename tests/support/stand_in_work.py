"""The C source of a stand-in for PyTorch's piece of work, and for a wait for the GPU."""

# The members and names are those of ProcessGroupNCCL.hpp.
_SOURCE = """
struct work {
    char base[OP_AT]; unsigned char op; char more[195]; long queued, number, flags, in;
};
int op(struct work *) __asm__("_ZNK4c10d4Work14retrieveOpTypeEv");
long number(struct work *) __asm__("_ZNK4c10d16ProcessGroupNCCL8WorkNCCL17getSequencenumberEv");
void check(struct work *) __asm__("_ZN4c10d16ProcessGroupNCCL8WorkNCCL12checkTimeoutESt8optional");
int op(struct work *work) { return work->op; }
long number(struct work *work) { return work->number; }
__attribute__((noinline)) void check(struct work *w) { __asm__ volatile("" :: "r"(w) : "memory"); }
void check_one(int op, long n, long in) { check(&(struct work){.op=op, .number=n, .in=in}); }
void synchronize(void) { for (;;) __asm__ volatile(""); }
"""


def work_source(op_at):
    """`op_at` is the offset of the operation, which differs between architectures."""
    return f"#define OP_AT {op_at}{_SOURCE}"
