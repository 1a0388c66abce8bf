#include "threads.h"

#include <setjmp.h>
#include <stdlib.h>

#define MOST_BUFFERS 24

static struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*thread_index)(void), (*thread_count)(void);
} openmp;

static __thread struct { void *memory; long bytes; } kept[MOST_BUFFERS];

typedef struct { Work *work; void *job; bool in_parallel; _Atomic bool has_failed; } Launch;

// Receives torch's GOMP_parallel, omp_get_thread_num and omp_get_num_threads. Until this call, kernels use one thread.
KERNEL use_openmp(void *parallel, void *thread_index, void *thread_count) {
    openmp.parallel = parallel, openmp.thread_index = thread_index, openmp.thread_count = thread_count;
    return true;
}

static void enter(void *argument) {
    Launch *launch = argument;
    jmp_buf escape;
    Thread thread = {0, 1, 0, &escape};
    if (launch->in_parallel) thread.index = openmp.thread_index(), thread.count = openmp.thread_count();
    if (_setjmp(escape)) launch->has_failed = true;
    else launch->work(launch->job, &thread);
}

bool run_threads(Work *work, void *job, bool in_parallel) {
    Launch launch = {work, job, in_parallel && openmp.parallel, false};
    if (launch.in_parallel) openmp.parallel(enter, &launch, 0, 0);  // 0 threads means as many as torch has set
    else enter(&launch);
    return !launch.has_failed;
}

void *scratch(Thread *thread, long bytes) {
    int slot = thread->buffers++;
    if (kept[slot].bytes < bytes) {
        free(kept[slot].memory);
        long rounded_up = ROUND_UP(bytes * 5 / 4, CACHE_LINE);
        kept[slot].memory = aligned_alloc(CACHE_LINE, rounded_up);
        kept[slot].bytes = kept[slot].memory ? rounded_up : 0;
        if (!kept[slot].memory) _longjmp(*(jmp_buf *)thread->escape, 1);
    }
    return kept[slot].memory;
}
