// RHEL 9.0 to 9.3 (5.14.0-70 to -362), and Ubuntu 22.04's 5.15.0-25.
#include "common.h"

struct task_struct { TASK_FIELDS; u64 start_boottime; };

struct mm_rss_stat { atomic_long_t count[4]; };
struct mm_struct {
	struct { MM_FIELDS; struct rb_root mm_rb; struct mm_rss_stat rss_stat; };
};
struct vm_area_struct { AREA_FIELDS; struct rb_node vm_rb; };

struct user_struct { kuid_t uid; };
enum ucount_type { UCOUNT_USER_NAMESPACES, UCOUNT_RLIMIT_NPROC = 12, UCOUNT_COUNTS = 16 };
struct ucounts { BEFORE_THE_COUNT; atomic_long_t ucount[UCOUNT_COUNTS]; };
struct cred { CRED_FIELDS; struct ucounts *ucounts; };
