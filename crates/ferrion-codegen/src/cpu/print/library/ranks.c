// Waiting for other ranks.

//: fence_ranks
static inline void fence_ranks(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

//: pause_for
// No sleep is shorter than a microsecond, so below that the thread only yields.
static i64 pause_for(i64 nanoseconds) {
  struct { long seconds, nanoseconds; } now;
  extern int clock_gettime(int, void *), sched_yield(void), usleep(unsigned);
  if (nanoseconds >= 1000) usleep(nanoseconds / 1000);
  else if (nanoseconds > 0) sched_yield();
#ifdef __APPLE__
  clock_gettime(6, &now);  // CLOCK_MONOTONIC
#else
  clock_gettime(1, &now);
#endif
  return now.seconds * 1000000000 + now.nanoseconds;
}
