/* Runs a list of launches on the processor's cores, in one OpenMP parallel region.

   Saved models hold kernels and a driver that were built against this file, and a process runs all
   kernels with the first driver that it loads. So nothing here may change its layout or meaning:
   a new interface takes new names, beside these. */
#ifndef AUTOTUNE_DRIVER_H
#define AUTOTUNE_DRIVER_H

#define AUTOTUNE_STACK_BYTES (16UL << 20)

typedef struct {
    /* Runs one work-group, on the buffers at the positions that `arguments` lists. */
    void (*entry)(void *const *buffers, const int *arguments);
    const int *arguments;
    unsigned long grid[3];
} autotune_launch;

/* GNU's, LLVM's and Intel's runtimes all have these. The compiler need not know OpenMP. */
typedef struct {
    void (*GOMP_parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*omp_get_max_threads)(void);
    int (*omp_get_num_threads)(void);
    int (*omp_get_thread_num)(void);
} autotune_openmp;

typedef struct {
    const autotune_launch *launches;
    void *const *buffers;
    int launch_count;
    int threads;  /* at most; OpenMP's own limit holds too */
    char *stacks; /* AUTOTUNE_STACK_BYTES for each thread, aligned to a page; for one run at a time */
    autotune_openmp openmp;
} autotune_schedule;

void autotune_run(const autotune_schedule *schedule);

/* For the kernels: where the calling thread is in its launch. */
unsigned long autotune_group_id(unsigned axis);
unsigned long autotune_group_count(unsigned axis);

#endif
