// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// What bcc compiles on the node.
#include "bcc_headers.h"
#include "bcc_loader.h"
#include "bcc_kernel.h"

#include "probes.h"
#include "self_check.c"
