// RHEL 9.6 (5.14.0-570) and 10.0 (6.12.0-55), and Ubuntu's 6.2.0-20 to 6.8.0-31.
#include "common.h"

struct task_struct { TASK_FIELDS; u64 start_boottime; };

struct maple_tree { void *ma_root; };
struct maple_range_64 { void *parent; unsigned long pivot[15]; };
struct mm_struct {
	struct { MM_FIELDS; struct maple_tree mm_mt; struct percpu_counter rss_stat[4]; };
};
struct vm_area_struct { AREA_FIELDS; };

struct user_struct { kuid_t uid; };
enum ucount_type { UCOUNT_USER_NAMESPACES, UCOUNT_COUNTS = 12 };
enum rlimit_type { UCOUNT_RLIMIT_NPROC, UCOUNT_RLIMIT_COUNTS = 4 };
struct ucounts {
	BEFORE_THE_COUNT;
	atomic_long_t rlimit[UCOUNT_RLIMIT_COUNTS];
	atomic_long_t ucount[UCOUNT_COUNTS];
};
struct cred { CRED_FIELDS; struct ucounts *ucounts; };
