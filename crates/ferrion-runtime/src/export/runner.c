typedef void (*ferrion_entry)(const uint64_t *, const uint64_t *, const int64_t *, int64_t, int64_t, char *);

// Runs every program, on several threads if OpenMP is on and the work pays for waking them.
static const char *ferrion_run(ferrion_entry entry, const uint64_t *arguments, int tensors, const int64_t *counts,
                               int64_t programs, double cycles, size_t scratch_bytes) {
  int64_t next = 0, run = (int64_t)(20000 / (cycles + 1)) + programs / 512 + 1;
#ifdef _OPENMP
#pragma omp parallel if (programs > 1 && (double)programs * cycles > 40000)
#endif
  {
    char *scratch = aligned_alloc(64, scratch_bytes / 64 * 64 + 64);
    for (int64_t first; scratch && (first = __atomic_fetch_add(&next, run, __ATOMIC_RELAXED)) < programs;)
      entry(arguments, arguments + tensors, counts, first, programs - first < run ? programs : first + run, scratch);
    free(scratch);
  }
  return next < programs ? "there is no memory for a kernel's scratch" : 0;
}
