// Built as libnccl.so.2 for a guest, in which importing PyTorch takes minutes.
// Its one collective is a barrier in memory that the ranks share.
#include <pthread.h>

void make_barrier(pthread_barrier_t *barrier, int ranks)
{
	pthread_barrierattr_t shared;

	pthread_barrierattr_init(&shared);
	pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(barrier, &shared, ranks);
}

int ncclAllReduce(void *from, void *to, long count, int type, int op, void *barrier, void *stream)
{
	return pthread_barrier_wait(barrier) > 0;
}
