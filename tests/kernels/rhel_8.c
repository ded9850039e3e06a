// RHEL 8.3 to 8.10 (4.18.0-240 to -553), and Ubuntu 20.04's 5.4.0-26.
#include "common.h"

struct task_struct { TASK_FIELDS; u64 real_start_time; };

struct mm_rss_stat { atomic_long_t count[4]; };
struct mm_struct {
	struct { MM_FIELDS; struct rb_root mm_rb; struct mm_rss_stat rss_stat; };
};
struct vm_area_struct { AREA_FIELDS; struct rb_node vm_rb; };

struct user_struct { BEFORE_THE_COUNT; atomic_t processes; };
enum ucount_type { UCOUNT_USER_NAMESPACES, UCOUNT_COUNTS = 9 };
struct ucounts { atomic_t ucount[UCOUNT_COUNTS]; };
struct cred { CRED_FIELDS; };
