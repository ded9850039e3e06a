// A libnvidia-ml.so.1 with two GPUs. Each call reads their state from $FAKE_NVML or /run/fake-nvml:
//   process GPU PID MIB [INSTANCE] | lost GPU | ecc GPU COUNT | xid GPU NUMBER [INSTANCE]
//   throttle GPU BITS | idle GPU 1 | unlisted GPU MIB | hang | crash | init ERROR
//   by_address GPU ERROR | clock GPU MHZ
// To open GPU N it opens $FAKE_NVML.N. It opens all at the start, unless told not to attach.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15, GPUS = 2, NO_ATTACH = 2 };
#define MIB (1ULL << 20)
typedef unsigned long long u64;
typedef struct { int index; } *device;
struct process { unsigned pid; u64 used; unsigned instance, compute_instance; };
struct event { device gpu; u64 type, data; unsigned instance, compute_instance; };
struct pci { char legacy[16]; unsigned domain, bus, number, id, subsystem; char address[32]; };

static int devices[GPUS] = { 0, 1 };

// The numbers on the `nth` line with that word, for that GPU if it is not -1.
static int find(const char *word, int gpu, int nth, long *values)
{
	FILE *file = fopen(getenv("FAKE_NVML") ?: "/run/fake-nvml", "r");
	char line[128], first[32];
	int found = 0;

	while (file && !found && fgets(line, sizeof(line), file)) {
		values[2] = values[3] = 0xFFFFFFFF; // no MIG instance
		found = sscanf(line, "%31s %li %li %li %li", first, values, values + 1, values + 2, values + 3) > 0 &&
			!strcmp(first, word) && (gpu < 0 || values[0] == gpu) && !nth--;
	}
	if (file)
		fclose(file);
	return found;
}

static int trouble(device gpu)
{
	long values[4];

	while (find("hang", -1, 0, values))
		usleep(10000);
	if (find("crash", -1, 0, values))
		_exit(1);
	return gpu && find("lost", gpu->index, 0, values) ? LOST : 0;
}

static long setting(const char *word, device gpu)
{
	long values[4];

	return find(word, gpu->index, 0, values) ? values[1] : 0;
}

static device opened(int index)
{
	char path[4096];

	snprintf(path, sizeof(path), "%s.%d", getenv("FAKE_NVML") ?: "/run/fake-nvml", index);
	open(path, O_RDONLY);
	return (device)&devices[index];
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, device *gpu)
{
	int index = strstr(address, ":4b:") != NULL;

	return setting("by_address", (device)&devices[index]) ?: trouble(*gpu = opened(index));
}

int nvmlInitWithFlags(unsigned flags)
{
	long values[4];

	for (int index = 0; index < GPUS && !(flags & NO_ATTACH); index++)
		opened(index);
	return find("init", -1, 0, values) ? values[0] : trouble(NULL);
}

int nvmlDeviceGetComputeRunningProcesses_v3(device gpu, unsigned *count, struct process *processes)
{
	unsigned room = *count;
	long values[4];

	for (*count = 0; find("process", gpu->index, *count, values); ++*count)
		if (*count < room)
			processes[*count] = (struct process){ values[1], values[2] * MIB, values[3], values[3] };
	return trouble(gpu) ?: *count > room ? TOO_SMALL : 0;
}

int nvmlDeviceGetMemoryInfo(device gpu, u64 *memory)
{
	long values[4];

	memory[0] = 24576 * MIB;
	memory[2] = setting("unlisted", gpu) * MIB;
	for (int nth = 0; find("process", gpu->index, nth, values); nth++)
		memory[2] += values[2] * MIB;
	memory[1] = memory[0] - memory[2];
	return trouble(gpu);
}

int nvmlEventSetWait_v2(void *set, struct event *event, unsigned milliseconds)
{
	static int reported;
	long values[4];

	for (unsigned waited = 0; !find("xid", -1, reported, values); waited += 10) {
		if (waited >= milliseconds)
			return TIMEOUT;
		usleep(10000);
	}
	reported++;
	*event = (struct event){ (device)&devices[values[0]], 8, values[1], values[2], values[2] };
	return 0;
}

#define QUERY(name, arguments, ...) int nvmlDeviceGet##name arguments { __VA_ARGS__; return trouble(gpu); }
QUERY(UUID, (device gpu, char *text), sprintf(text, "GPU-00000000-0000-0000-0000-00000000000%d", gpu->index))
QUERY(Index, (device gpu, unsigned *index), *index = gpu->index)
QUERY(Name, (device gpu, char *text), strcpy(text, "Fake 24GB"))
QUERY(PciInfo_v3, (device gpu, struct pci *pci), sprintf(pci->address, "00000000:%dB:00.0", 3 + gpu->index))
QUERY(UtilizationRates, (device gpu, unsigned *rates), rates[0] = setting("idle", gpu) ? 0 : 97, rates[1] = 40)
QUERY(Temperature, (device gpu, int sensor, unsigned *degrees), *degrees = 61 + gpu->index)
QUERY(ClockInfo, (device gpu, int kind, unsigned *megahertz), *megahertz = setting("clock", gpu) ?: 1980)
QUERY(PowerUsage, (device gpu, unsigned *milliwatts), *milliwatts = 310500)
QUERY(EnforcedPowerLimit, (device gpu, unsigned *milliwatts), *milliwatts = 350000)
QUERY(CurrentClocksThrottleReasons, (device gpu, u64 *bits), *bits = setting("throttle", gpu))
QUERY(TotalEccErrors, (device gpu, int fatal, int kind, u64 *count), *count = fatal ? setting("ecc", gpu) : 5)
QUERY(RemappedRows, (device gpu, unsigned *a, unsigned *b, unsigned *pending, unsigned *failed), *a = 2, *b = *pending = *failed = 0)
QUERY(PcieReplayCounter, (device gpu, unsigned *count), *count = 0)
QUERY(NvLinkErrorCounter, (device gpu, unsigned link, int kind, u64 *count), *count = gpu->index == 0 && kind == 2)
int nvmlDeviceGetNvLinkState(device gpu, unsigned link, unsigned *on) { return link < 3 ? *on = 1, 0 : NOT_SUPPORTED; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = GPUS, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *gpu) { return *gpu = opened(index), 0; }
int nvmlShutdown(void) { return 0; }
int nvmlEventSetCreate(void **set) { return *set = devices, 0; }
int nvmlDeviceRegisterEvents(device gpu, u64 kinds, void *set) { return 0; }
const char *nvmlErrorString(int error) { return "an error"; }
