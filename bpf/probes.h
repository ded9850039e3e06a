// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The probe logic, for either loader.
#pragma once

#include "kernel.h"
#include "events.h"
#include "watched.h"
#include "shares.h"
#include "backup_probes.h"
#include "user_memory.h"
#include "faults.h"
#include "describe.h"
#include "python_frames.h"
#include "python_lines.h"
#include "python_stack.h"
#include "tensors.h"

// oom.c comes first: where its optional probe is refused, loading fails before any other work.
#include "oom.c"
#include "files.c"
#include "exits.c"
#include "signals.c"
#include "dying.c"
#include "output.c"
#include "lifecycle.c"
#include "connections.c"
#include "failed_syscalls.c"
#include "syscalls.c"
#include "process_groups.c"
#include "collectives.c"
#include "polling.c"
