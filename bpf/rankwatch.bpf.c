// SPDX-License-Identifier: (BSD-2-Clause OR GPL-2.0-only)
// The object that libbpf loads.
#include "libbpf_loader.h"
#include "libbpf_kernel.h"

#include "probes.h"
#include "memory_samples.c"
