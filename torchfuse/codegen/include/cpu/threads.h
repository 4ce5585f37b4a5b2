// Shares tasks among the threads of torch's own OpenMP pool.
extern "C" int omp_get_thread_num();
extern "C" int omp_get_num_threads();

namespace tf {

// Each thread takes one run of tasks. What a task computes never depends on who runs it.
struct Worker {
  i64 index, count;
  TF_INLINE i64 begin(i64 tasks) const { return count == 1 ? 0 : tasks * index / count; }
  TF_INLINE i64 end(i64 tasks) const { return count == 1 ? tasks : tasks * (index + 1) / count; }
  // So that the odd tasks of many small sections do not all fall to one thread.
  TF_INLINE Worker rotated(i64 by) const { return {count == 1 ? 0 : (index + by) % count, count}; }
};

// All threads or one: libgomp ends and restarts threads whenever the size of a team changes.
template <class F> TF_INLINE int in_parallel(i64 threads, F work) {
  if (threads == 1) return work(Worker{0, 1});
  int status = 0;
#pragma omp parallel num_threads(int(threads))
  if (const int found = work(Worker{omp_get_thread_num(), omp_get_num_threads()}))
    __atomic_fetch_or(&status, found, __ATOMIC_RELAXED);
  return status;
}

}  // namespace tf
