// Ubuntu's 5.8.0-25 and 5.11.0-16.
#include "common.h"

struct task_struct { TASK_FIELDS; u64 start_boottime; };

struct mm_rss_stat { atomic_long_t count[4]; };
struct mm_struct {
	struct { MM_FIELDS; struct rb_root mm_rb; struct mm_rss_stat rss_stat; };
};
struct vm_area_struct { AREA_FIELDS; struct rb_node vm_rb; };

struct user_struct { BEFORE_THE_COUNT; atomic_t processes; };
enum ucount_type { UCOUNT_USER_NAMESPACES, UCOUNT_COUNTS = 9 };
struct ucounts { atomic_t ucount[UCOUNT_COUNTS]; };
struct cred { CRED_FIELDS; };
