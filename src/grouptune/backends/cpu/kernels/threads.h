// Runs a kernel on PyTorch's own OpenMP threads. The library links no runtime, so no second pool competes with them.
//
// A kernel's result must not depend on the number of threads, or on which of them is first.
#pragma once
#include "vectors.h"

#define WORTH_THREADS 32768  // an elementwise kernel on fewer values than this runs on one thread

typedef struct { long index, count; int buffers; void *escape; } Thread;
typedef struct { long start, end; } Range;
typedef void Work(void *job, Thread *thread);

// Calls `work` once on each thread, or on this one alone. Returns false if one of them ran out of memory.
bool run_threads(Work *work, void *job, bool in_parallel);

// Returns the thread's next buffer, which it keeps for later kernels. If there is no memory, this jumps out of `work`.
void *scratch(Thread *thread, long bytes);

// Returns part `index` of `count` nearly equal parts of `size`, cut at multiples of `unit`.
INLINE Range part_of(long size, long unit, long index, long count) {
    long units = CEIL_DIV(size, unit);
    return (Range){MIN(size, units * index / count * unit), MIN(size, units * (index + 1) / count * unit)};
}

INLINE Range own_share(const Thread *thread, long size, long unit) { return part_of(size, unit, thread->index, thread->count); }
