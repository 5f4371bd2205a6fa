// Waiting for other ranks.

//: fence_ranks
static inline void fence_ranks(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

//: pause_for
static i64 clock_nanoseconds(void) {
  struct { long seconds, nanoseconds; } now;
  extern int clock_gettime(int, void *);
#ifdef __APPLE__
  clock_gettime(6, &now);  // CLOCK_MONOTONIC
#else
  clock_gettime(1, &now);
#endif
  return now.seconds * 1000000000 + now.nanoseconds;
}
// No sleep is shorter than a microsecond, so below that the thread only yields. But a yield gives a busy
// process its whole time slice, where a sleeper is woken ahead of it: after a slow one, sleep for a while.
static i64 pause_for(i64 nanoseconds) {
  extern int sched_yield(void), usleep(unsigned);
  static i64 crowded_until;
  i64 before = clock_nanoseconds();
  if (nanoseconds <= 0) return before;
  if (nanoseconds >= 1000 || before < __atomic_load_n(&crowded_until, __ATOMIC_RELAXED)) {
    usleep(nanoseconds / 1000 + 1);
    return clock_nanoseconds();
  }
  sched_yield();
  i64 after = clock_nanoseconds();
  if (after - before > 1000000) __atomic_store_n(&crowded_until, after + 100000000, __ATOMIC_RELAXED);
  return after;
}
