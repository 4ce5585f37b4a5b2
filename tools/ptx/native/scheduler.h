// Runs a grid: one block at a time, with a fiber for each thread. A warp runs alone up to its next
// barrier. The state is global, so the caller lets in one launch at a time.
#include <fenv.h>
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

namespace scheduler {

constexpr u32 WARP = 32, MAX_THREADS = 1024, MAX_SHARED_BYTES = 1 << 20;
// Not a power of two, or the tops of all stacks would share one set of the cache.
constexpr size_t STACK_BYTES = 256 * 1024 + 320;

enum class State { unstarted, ready, in_warp_wait, in_block_wait, done };

struct Fiber : Thread {
  State state;
  const char* site;
  u32 members, value, source, received;
  // The barriers and shuffles that it has come to.
  u32 meetings;
  bool has_stack;
  jmp_buf start, resume;
};

static Fiber fibers[MAX_THREADS];
alignas(16) static char stacks[MAX_THREADS][STACK_BYTES];
alignas(1024) static u8 shared[MAX_SHARED_BYTES];
static jmp_buf after_turn, after_fault;
static const Kernel* kernel;
static u64 parameters;
static u32 shared_bytes;
static counter::Counts counts;
static Fault fault;
static char fault_text[512];
static Files mapped_files;

[[noreturn]] static void fail(Thread& thread, Fault kind, const char* site, const char* problem) {
  fault = kind;
  snprintf(fault_text, sizeof fault_text, "%s: %s, in thread %u of block %u", problem, site,
           u32(static_cast<Fiber*>(&thread) - fibers), thread.ctaid[0]);
  _longjmp(after_fault, 1);
}

// Tensors that are mapped from a checkpoint can start at any byte. A GPU would hold aligned copies.
static void misaligned(Thread& thread, const char* site, u64 address) {
  if (!mapped_files.hold(address)) fail(thread, Fault::misaligned, site, "a misaligned access");
}

static void pause(Fiber& fiber, State state, const char* site) {
  fiber.state = state, fiber.site = site, ++fiber.meetings;
  if (!_setjmp(fiber.resume)) _longjmp(after_turn, 1);
}

static void wait_for_block(Thread& thread, const char* site) {
  pause(static_cast<Fiber&>(thread), State::in_block_wait, site);
}

static u32 exchange(Thread& thread, const char* site, u32 members, u32 value, u32 source) {
  if (!(members >> thread.lane & members >> source & 1))
    fail(thread, Fault::trap, site, "a shuffle with a lane outside its mask");
  Fiber& fiber = static_cast<Fiber&>(thread);
  fiber.members = members, fiber.value = value, fiber.source = source;
  pause(fiber, State::in_warp_wait, site);
  return fiber.received;
}

static void note(Thread& thread, Access access, u64 address) {
  if (address - u64(stacks) < sizeof stacks) return;  // Local memory, by a generic address.
  if (!access.is_shared && !access.is_store) thread.asked += access.bytes;
  const u32 meetings = static_cast<Fiber&>(thread).meetings;
  counts.note(thread.request + access.is_shared, thread.lane, meetings, access, address);
}

// This frame is never left, so every later thread on the stack can start from it.
static void fiber_main(int index) {
  if (_setjmp(fibers[index].start)) {
    kernel->run(fibers[index], parameters);
    fibers[index].state = State::done;
  }
  _longjmp(after_turn, 1);
}

// ucontext only opens a stack: switching with it would take a system call each time.
static void open_stack(int index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[index], context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, reinterpret_cast<void (*)()>(fiber_main), 1, index);
  fibers[index].has_stack = true;
  if (!_setjmp(after_turn)) setcontext(&context);
}

static void take_turn(Fiber& fiber) {
  if (!_setjmp(after_turn))
    _longjmp(fiber.state == State::unstarted ? fiber.start : fiber.resume, 1);
}

// Completes the exchange that lane `first` waits in, if all its members have come to it.
static bool complete_exchange(Fiber* warp, u32 lanes, const Fiber& first) {
  const u32 members = first.members;
  for (u32 lane = 0; lane < WARP; ++lane) {
    if (!(members >> lane & 1)) continue;
    if (lane >= lanes || warp[lane].state != State::in_warp_wait) return false;
    if (warp[lane].site != first.site || warp[lane].members != members) return false;
  }
  for (u32 lane = 0; lane < lanes; ++lane)
    if (members >> lane & 1)
      warp[lane].received = warp[warp[lane].source].value, warp[lane].state = State::ready;
  return true;
}

static void run_warp(Fiber* warp, u32 lanes) {
  for (bool progress = true; progress;) {
    for (Fiber* fiber = warp; fiber < warp + lanes; ++fiber)
      if (fiber->state == State::unstarted || fiber->state == State::ready) take_turn(*fiber);
    progress = false;
    Fiber* stuck = nullptr;
    for (Fiber* fiber = warp; fiber < warp + lanes; ++fiber) {
      if (fiber->state != State::in_warp_wait) continue;
      if (complete_exchange(warp, lanes, *fiber)) progress = true;
      else if (!stuck) stuck = fiber;
    }
    if (stuck && !progress) fail(*stuck, Fault::trap, stuck->site, "a divergent shuffle");
  }
}

static void run_block(u32 number, u32 threads) {
  memset(shared, 0xff, shared_bytes);  // NaN in every float type
  for (Fiber* const end = fibers + threads;;) {
    for (Fiber* warp = fibers; warp < end; warp += WARP) {
      run_warp(warp, end - warp < WARP ? end - warp : WARP);
      if (kernel->is_counted) counts.close_requests(number);
    }
    Fiber* waiter = fibers;
    while (waiter < end && waiter->state == State::done) ++waiter;
    if (waiter == end) return;
    for (Fiber* fiber = fibers; fiber < end; ++fiber) {
      if (fiber->state == State::done || fiber->site != waiter->site)
        fail(*waiter, Fault::trap, waiter->site, "a divergent barrier");
      fiber->state = State::ready;
    }
  }
}

static void unravel(u64 index, const u32 (&shape)[3], u32 (&place)[3]) {
  for (int axis = 0; axis < 3; ++axis) place[axis] = index % shape[axis], index /= shape[axis];
}

static void run_blocks(const u32 (&grid)[3], const u32 (&block)[3]) {
  const u32 threads = block[0] * block[1] * block[2];
  for (u32 index = 0; index < threads; ++index) {
    Fiber& fiber = fibers[index];
    if (!fiber.has_stack) open_stack(index);
    unravel(index, block, fiber.tid);
    memcpy(fiber.ntid, block, sizeof block), memcpy(fiber.nctaid, grid, sizeof grid);
    fiber.lane = index % WARP, fiber.shared = shared, fiber.shared_bytes = shared_bytes;
    fiber.wait_for_block = wait_for_block, fiber.exchange = exchange;
    fiber.misaligned = misaligned, fiber.fail = fail, fiber.note = note;
  }
  for (u64 index = 0; index < u64(grid[0]) * grid[1] * grid[2]; ++index) {
    u32 place[3];
    unravel(index, grid, place);
    for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber) {
      memcpy(fiber->ctaid, place, sizeof place), fiber->state = State::unstarted;
      fiber->request = fiber->asked = fiber->arrived = fiber->most_in_flight = 0;
      fiber->meetings = 0;
    }
    run_block(index, threads);
    for (u32 k = 0; kernel->is_counted && k < threads; ++k)
      counts.bytes_in_flight += fibers[k].most_in_flight;
  }
}

// After a fault, `fault_text` describes it.
static Fault run_grid(const Kernel& launched, const u32 (&grid)[3], const u32 (&block)[3],
                      u32 dynamic_bytes, const void* arguments) {
  kernel = &launched, parameters = u64(arguments), fault = Fault::none;
  shared_bytes = launched.dynamic_start + dynamic_bytes;
  if (launched.is_counted) counts = {};
  mapped_files.forget();
  // The program may have told the host to flush subnormals, which a GPU would not hear of.
  fenv_t environment;
  fegetenv(&environment);
  fesetenv(FE_DFL_ENV);
  if (!_setjmp(after_fault)) run_blocks(grid, block);
  fesetenv(&environment);
  return fault;
}

}  // namespace scheduler
