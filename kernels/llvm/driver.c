/* Each thread owns a contiguous share of every launch's work-groups, so that a core keeps its part
   of the data from one launch to the next. It works through that from the front, then helps its
   neighbours from the back. A launch is over when its groups are, so no thread waits for one that
   is merely late. */
#include "driver.h"

/* With no system header, any clang can build this file. */
typedef struct {
    unsigned long words[16];
} core_set;
int sched_yield(void);
int sched_getcpu(void);
int sched_getaffinity(int, unsigned long, core_set *);
int sched_setaffinity(int, unsigned long, const core_set *);

enum {
    CHUNKS = 32,    /* in a share, at most */
    NEIGHBOURS = 3, /* that a thread may help */
    SPINS = 1000,   /* before a waiting thread offers its core to others */
    LINE = 128,     /* bytes that keep two counters out of each other's way */
};

/* A share's state is one word: the launch's number, and the chunks taken from its back and front.
   An earlier number means that nothing has been taken, so nobody has to reset it. */
enum { FRONT = 1, BACK = 1 << 8, LAUNCH = 1 << 16 };

typedef struct {
    const autotune_schedule *schedule;
    _Alignas(LINE) unsigned long finished; /* work-groups, of all launches so far */
    _Alignas(LINE) unsigned long arrived;  /* threads */
    core_set claimed;
} region;

typedef struct {
    region *region;
    int number, threads;
} worker;

static _Thread_local struct {
    unsigned long id[3];
    const unsigned long *grid;
} group;

unsigned long autotune_group_id(unsigned axis) { return axis < 3 ? group.id[axis] : 0; }

unsigned long autotune_group_count(unsigned axis) { return axis < 3 ? group.grid[axis] : 1; }

/* It lies just above the thread's stack. */
static unsigned long *state_of(const autotune_schedule *schedule, int thread) {
    return (unsigned long *)(schedule->stacks + (thread + 1) * AUTOTUNE_STACK_BYTES - LINE);
}

/* The chunk that is now the caller's, or -1. */
static long take(unsigned long *state, unsigned long launch, long chunks, int end) {
    unsigned long seen = __atomic_load_n(state, __ATOMIC_RELAXED);
    for (;;) {
        const unsigned long now = seen / LAUNCH < launch ? launch * LAUNCH : seen;
        const long front = now % BACK, back = now % LAUNCH / BACK;
        if (now / LAUNCH > launch || front + back == chunks) return -1;
        if (__atomic_compare_exchange_n(state, &seen, now + end, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            return end == FRONT ? front : chunks - 1 - back;
    }
}

static void run_groups(const autotune_launch *launch, void *const *buffers, unsigned long first,
                       unsigned long count) {
    const unsigned long *grid = group.grid = launch->grid;
    unsigned long *id = group.id;
    id[0] = first % grid[0], id[1] = first / grid[0] % grid[1], id[2] = first / grid[0] / grid[1];
    while (count--) {
        launch->entry(buffers, launch->arguments);
        for (int axis = 0; axis < 3 && ++id[axis] == grid[axis]; axis++) id[axis] = 0;
    }
}

/* Runs what is left of one thread's share. Returns the number of work-groups that it ran. */
static unsigned long run_share(const worker *self, int launch, unsigned long groups, int owner) {
    const autotune_schedule *schedule = self->region->schedule;
    const unsigned long start = (groups * owner + self->threads - 1) / self->threads;
    const unsigned long size = (groups * (owner + 1) + self->threads - 1) / self->threads - start;
    const long chunks = size < CHUNKS ? size : CHUNKS;
    const int end = owner == self->number ? FRONT : BACK;
    unsigned long ran = 0;
    for (long chunk; chunks && (chunk = take(state_of(schedule, owner), launch, chunks, end)) >= 0;) {
        const unsigned long first = size * chunk / chunks, count = size * (chunk + 1) / chunks - first;
        run_groups(schedule->launches + launch, schedule->buffers, start + first, count);
        ran += count;
    }
    return ran;
}

static void wait_for(const unsigned long *counter, unsigned long value) {
    for (long spins = 0; __atomic_load_n(counter, __ATOMIC_ACQUIRE) < value; spins++) {
        if (spins > SPINS) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#else
        __asm__ volatile("isb");
#endif
    }
}

static void run_launches(const worker *self) {
    const autotune_schedule *schedule = self->region->schedule;
    unsigned long due = 0;
    for (int launch = 0; launch < schedule->launch_count; launch++) {
        const unsigned long *grid = schedule->launches[launch].grid;
        const unsigned long groups = grid[0] * grid[1] * grid[2];
        unsigned long ran = 0;
        wait_for(&self->region->finished, due);
        for (int step = 0; step <= NEIGHBOURS && step < self->threads; step++)
            ran += run_share(self, launch, groups, (self->number + step) % self->threads);
        if (ran) __atomic_fetch_add(&self->region->finished, ran, __ATOMIC_RELEASE);
        due += groups;
    }
}

/* Kernels keep __local arrays as large as a cache on the stack. Neither the caller's thread nor
   OpenMP's, which another library may have started, need have the room. */
void autotune_call_on_stack(const worker *, void (*)(const worker *), void *top)
        __attribute__((visibility("hidden")));
__asm__(".pushsection .text\n .p2align 4\n autotune_call_on_stack:\n"
#if defined(__x86_64__)
        "push %rbp\n mov %rsp, %rbp\n mov %rdx, %rsp\n call *%rsi\n leave\n ret\n"
#elif defined(__aarch64__)
        "stp x29, x30, [sp, #-16]!\n mov x29, sp\n mov sp, x2\n blr x1\n"
        "mov sp, x29\n ldp x29, x30, [sp], #16\n ret\n"
#else
#error "the llvm target runs on x86-64 and AArch64"
#endif
        ".popsection");

static void work(region *region, int number, int threads) {
    const worker self = {region, number, threads};
    autotune_call_on_stack(&self, run_launches, state_of(region->schedule, number));
}

/* False if another thread of the region has claimed the core that the caller is on. */
static int claim_core(region *region) {
    const unsigned core = sched_getcpu();
    if (core >= 8 * sizeof(core_set)) return 1;
    const unsigned long bit = 1UL << core % 64;
    return !(__atomic_fetch_or(region->claimed.words + core / 64, bit, __ATOMIC_RELAXED) & bit);
}

/* Linux may wake two threads on one core, where OpenMP's spinning makes each wait milliseconds for
   the other. So the second moves to a free core of its mask, if there is one, and keeps its mask. */
static void leave_shared_core(region *region) {
    core_set allowed, unclaimed;
    if (claim_core(region) || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    for (unsigned word = 0; word < sizeof(core_set) / sizeof(long); word++)
        unclaimed.words[word] =
            allowed.words[word] & ~__atomic_load_n(region->claimed.words + word, __ATOMIC_RELAXED);
    if (sched_setaffinity(0, sizeof unclaimed, &unclaimed)) return;
    claim_core(region);
    sched_setaffinity(0, sizeof allowed, &allowed);
}

static void work_in_team(void *shared) {
    region *region = shared;
    const int number = region->schedule->openmp.omp_get_thread_num();
    const int threads = region->schedule->openmp.omp_get_num_threads();
    if (number) leave_shared_core(region);
    __atomic_fetch_add(&region->arrived, 1, __ATOMIC_RELAXED);
    work(region, number, threads);
    wait_for(&region->arrived, threads); /* unlike OpenMP's barrier, this gives way to them */
}

void autotune_run(const autotune_schedule *schedule) {
    const int allowed = schedule->openmp.omp_get_max_threads();
    const int threads = schedule->threads < allowed ? schedule->threads : allowed;
    region shared = {.schedule = schedule};
    for (int thread = 0; thread < threads; thread++) *state_of(schedule, thread) = 0;
    if (threads == 1) {
        work(&shared, 0, 1);
    } else {
        claim_core(&shared);
        schedule->openmp.GOMP_parallel(work_in_team, &shared, threads, 0);
    }
}
