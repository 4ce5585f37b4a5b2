// Shares tasks among the threads of torch's own OpenMP pool.
extern "C" int omp_get_thread_num();
extern "C" int omp_get_num_threads();

namespace tf {

// How many tasks of one thread's run have been taken, for each of a stage's first sections.
struct alignas(64) Taken { i64 tasks[8]; };

// Each thread has one run of tasks. What a task computes never depends on who runs it.
struct Worker {
  i64 index, count;
  Taken* taken;
  i64 section;
  TF_INLINE i64 begin(i64 tasks) const { return count == 1 ? 0 : tasks * index / count; }
  TF_INLINE i64 end(i64 tasks) const { return count == 1 ? tasks : tasks * (index + 1) / count; }
  // So that the odd tasks of many small sections do not all fall to one thread.
  TF_INLINE Worker rotated(i64 by) const {
    return {count == 1 ? 0 : (index + by) % count, count, taken, by};
  }
};

// Gives a thread its own run, and then what is left of its neighbours', for cores differ in speed.
struct Helping {
  Worker worker;
  i64 tasks, helped = 0, own = 0;
  i64 next() {
    if (worker.count == 1 || worker.section >= 8)
      return worker.begin(tasks) + own < worker.end(tasks) ? worker.begin(tasks) + own++ : tasks;
    for (; helped < least<i64>(worker.count, 4); ++helped) {
      const Worker owner = worker.rotated(helped);
      i64* taken = worker.taken[owner.index].tasks + worker.section;
      const i64 task = owner.begin(tasks) + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED);
      if (task < owner.end(tasks)) return task;
    }
    return tasks;
  }
};

// All threads or one: libgomp ends and restarts threads whenever the size of a team changes.
template <class F> TF_INLINE int in_parallel(i64 threads, F work) {
  if (threads == 1) return work(Worker{0, 1});
  int status = 0;
  Taken* taken = (Taken*)__builtin_alloca_with_align(threads * sizeof(Taken), 512);
  __builtin_memset(taken, 0, threads * sizeof(Taken));
#pragma omp parallel num_threads(int(threads))
  if (const int found = work(Worker{omp_get_thread_num(), omp_get_num_threads(), taken}))
    __atomic_fetch_or(&status, found, __ATOMIC_RELAXED);
  return status;
}

}  // namespace tf
