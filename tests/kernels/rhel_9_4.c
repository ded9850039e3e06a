// RHEL 9.4 (5.14.0-427). It has maple trees, but does not keep mappings in one.
#include "common.h"

struct task_struct { TASK_FIELDS; u64 start_boottime; };

struct maple_tree { void *ma_root; };
struct maple_range_64 { void *parent; unsigned long pivot[15]; };
struct mm_struct {
	struct { MM_FIELDS; struct rb_root mm_rb; struct percpu_counter rss_stat[4]; };
};
struct vm_area_struct { AREA_FIELDS; struct rb_node vm_rb; };

struct user_struct { kuid_t uid; };
enum ucount_type { UCOUNT_USER_NAMESPACES, UCOUNT_RLIMIT_NPROC = 12, UCOUNT_COUNTS = 16 };
struct ucounts { BEFORE_THE_COUNT; atomic_long_t ucount[UCOUNT_COUNTS]; };
struct cred { CRED_FIELDS; struct ucounts *ucounts; };
