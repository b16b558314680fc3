// Runs the blocks of a launch one after another, with a block's threads as fibers.
//
// A thread runs until it must wait, and a warp until all its threads wait at a barrier, so that each gets as far
// ahead of the others as a GPU could let it.

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

#include "emulated_gpu.h"

Dim threadIdx{0, 0, 0}, blockIdx{0, 0, 0}, blockDim{1, 1, 1}, gridDim{1, 1, 1};

enum Order { FORWARD, REVERSE, SHUFFLED };
struct Span { char* start; long bytes; };

// emulated_gpu.py has the same fields.
struct Launch {
  void (*entry)(const long long*);
  const long long* args;
  const Span* shared;
  long shared_count, blocks, threads, order;
  long first, stride;  // The nth block to run is (first + n * stride) % blocks.
  long done, nanoseconds;
  unsigned long random;
  void* address;
  char fault[256];
};

namespace {

constexpr int LANES = 32, WARPS = 32, SLOT_BYTES = 128, MOST_COPIES = 128, POISON = 0xff;
constexpr long STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

using Context = void* [5];  // For __builtin_setjmp, which saves no signal mask and so makes no system call.

struct Copy { void* to; char value[16]; unsigned bytes, group; };

struct Thread {
  Context context;
  Copy copies[MOST_COPIES];  // A ring of those that are under way.
  unsigned started, finished, groups;
  unsigned mask, partners;
  int line;
  const char* received;
};

// Each word is a set of lanes.
struct Warp {
  unsigned present, unstarted, ready, exchanging;
  alignas(16) char brought[LANES * SLOT_BYTES];
  // A lane may run on to other exchanges while its partners have yet to read this one's results.
  unsigned readers[LANES + 1];
  alignas(16) char results[LANES + 1][LANES * SLOT_BYTES];
};

Launch* launch;
Thread threads[WARPS * LANES];
Warp warps[WARPS];
int warp_count, warp_order[WARPS], turn, lane_flip;
int waiting, barrier_line, votes, last_votes;
Context stacks[WARPS * LANES], host;
int stacks_made, stacks_used;
sigjmp_buf escape;

[[noreturn, gnu::noinline]] void jump(Context to) { __builtin_longjmp(to, 1); }

unsigned draw(unsigned below) {
  launch->random = launch->random * 6364136223846793005ul + 1442695040888963407ul;
  return (launch->random >> 33) % below;
}

// Lets all threads go, at the start of a block or from a barrier.
void release_block() {
  for (int n = 0; n < warp_count; ++n) {
    warps[n].ready = warps[n].present;
    int place = launch->order == SHUFFLED ? draw(n + 1) : n;
    warp_order[n] = warp_order[place];
    warp_order[place] = launch->order == REVERSE ? warp_count - 1 - n : n;
  }
  lane_flip = launch->order == SHUFFLED ? draw(2) : launch->order == REVERSE;
  turn = waiting = 0;
  last_votes = votes;
  votes = 0;
}

// Makes `threadIdx` the next thread to run. False once all have returned.
bool advance() {
  for (; turn < warp_count; ++turn) {
    Warp& warp = warps[warp_order[turn]];
    if (warp.ready) {
      int lane = lane_flip ? LANES - 1 - __builtin_clz(warp.ready) : __builtin_ctz(warp.ready);
      warp.ready &= ~(1u << lane);
      threadIdx.x = warp_order[turn] * LANES + lane;
      return true;
    }
    if (warp.exchanging) {
      threadIdx.x = warp_order[turn] * LANES + __builtin_ctz(warp.exchanging);
      const Thread& stuck = threads[threadIdx.x];
      emulated_fault("deadlock: not all the lanes of mask %#x come to line %d", stuck.mask, stuck.line);
    }
  }
  if (!waiting) return false;
  if (waiting < launch->threads)
    emulated_fault("divergent barrier: only %d of %ld threads come to line %d", waiting, launch->threads, barrier_line);
  release_block();
  return advance();
}

// Whether the thread had yet to start.
bool mark_started() {
  unsigned &unstarted = warps[threadIdx.x / LANES].unstarted, bit = 1u << threadIdx.x % LANES;
  bool is_new = unstarted & bit;
  unstarted &= ~bit;
  return is_new;
}

// A thread that never waits leaves its stack to the next, so a kernel without barriers never switches.
[[noreturn, gnu::noinline]] void run_threads() {
  do {
    Thread& self = threads[threadIdx.x];
    self.started = self.finished = self.groups = 0;
    launch->entry(launch->args);
    if (self.started != self.finished) emulated_fault("it never waits for some of its asynchronous copies");
    if (!advance()) jump(host);
  } while (mark_started());
  jump(threads[threadIdx.x].context);
}

ucontext_t maker;

void stack_base() {
  if (!__builtin_setjmp(stacks[stacks_made])) setcontext(&maker);
  run_threads();
}

void make_stack() {
  char* memory = (char*)mmap(0, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(memory + GUARD_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE);
  ucontext_t fresh;
  getcontext(&fresh);
  fresh.uc_stack.ss_sp = memory + GUARD_BYTES;
  fresh.uc_stack.ss_size = STACK_BYTES - stacks_made % 64 * 320;  // Or all their tops share a few cache sets.
  makecontext(&fresh, stack_base, 0);
  swapcontext(&maker, &fresh);
  ++stacks_made;
}

[[gnu::noinline]] void switch_from(Context own) {
  if (__builtin_setjmp(own)) return;
  advance();
  if (!mark_started()) jump(threads[threadIdx.x].context);
  if (stacks_used == stacks_made) make_stack();
  jump(stacks[stacks_used++]);
}

void run_block() {
  for (long n = 0; n < launch->shared_count; ++n) memset(launch->shared[n].start, POISON, launch->shared[n].bytes);
  for (int n = 0; n < warp_count; ++n) {
    long lanes = launch->threads - n * LANES;
    warps[n].present = warps[n].unstarted = lanes < LANES ? (1u << lanes) - 1 : ~0u;
    warps[n].exchanging = 0;
  }
  stacks_used = 0;
  release_block();
  switch_from(host);
}

void finish_exchange(Warp& warp, Thread* lanes, unsigned partners, unsigned bytes) {
  for (unsigned& readers : warp.readers) readers &= ~partners;
  int spare = 0;
  while (warp.readers[spare]) ++spare;
  warp.readers[spare] = partners;
  char* results = (char*)memcpy(warp.results[spare], warp.brought, LANES * bytes);
  for (int lane = 0; lane < LANES; ++lane) {
    if (partners >> lane & 1) lanes[lane].received = results, lanes[lane].partners = partners;
    else memset(results + lane * bytes, POISON, bytes);
  }
  warp.exchanging &= ~partners;
  warp.ready |= partners;
}

void on_signal(int number, siginfo_t* info, void*) {
  if (number == SIGFPE) emulated_fault("an integer is divided by zero, or the quotient overflows");
  if (number == SIGILL) emulated_fault("trap");
  launch->address = info->si_addr;
  emulated_fault("illegal address");
}

long now() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

void run_blocks() {
  long end = now() + launch->nanoseconds;
  while (launch->done < launch->blocks) {
    blockIdx.x = (launch->first + launch->done * launch->stride) % launch->blocks;
    run_block();
    ++launch->done;
    if (launch->nanoseconds && now() > end) return;
  }
}

}  // namespace

extern "C" {

int emulated_barrier(int vote, int line) {
  if (waiting++ && line != barrier_line)
    emulated_fault("divergent barrier: some threads wait on line %d, and some on line %d", barrier_line, line);
  barrier_line = line;
  votes += vote != 0;
  switch_from(threads[threadIdx.x].context);
  return last_votes;
}

const void* emulated_exchange(unsigned mask, const void* mine, unsigned bytes, int line) {
  int lane = threadIdx.x % LANES;
  Warp& warp = warps[threadIdx.x / LANES];
  Thread &self = threads[threadIdx.x], *lanes = &self - lane;
  if (!(mask >> lane & 1)) emulated_fault("mask %#x on line %d leaves out the lane that gives it", mask, line);
  if (bytes > SLOT_BYTES) emulated_fault("the emulator cannot exchange %u bytes", bytes);
  self.mask = mask, self.line = line;
  if (bytes == 4) memcpy(warp.brought + lane * 4, mine, 4);  // Inlined.
  else memcpy(warp.brought + lane * bytes, mine, bytes);
  warp.exchanging |= 1u << lane;
  if (unsigned partners = mask & warp.present; !(partners & ~warp.exchanging)) {
    for (int other = 0; other < LANES; ++other)
      if (partners >> other & 1 && (lanes[other].mask != mask || lanes[other].line != line))
        emulated_fault("divergent warp: its lanes meet with different masks, or from lines %d and %d", line, lanes[other].line);
    finish_exchange(warp, lanes, partners, bytes);
  }
  switch_from(self.context);
  return self.received;
}

void emulated_start_copy(void* to, const void* value, unsigned bytes) {
  Thread& self = threads[threadIdx.x];
  if (self.started - self.finished == MOST_COPIES) emulated_fault("the emulator cannot hold so many copies");
  Copy& copy = self.copies[self.started++ % MOST_COPIES];
  copy.to = to, copy.bytes = bytes, copy.group = self.groups;
  memcpy(copy.value, value, bytes);
}

void emulated_commit_copies() { ++threads[threadIdx.x].groups; }

void emulated_await_copies(unsigned later_groups) {
  for (Thread& self = threads[threadIdx.x]; self.finished < self.started; ++self.finished) {
    const Copy& copy = self.copies[self.finished % MOST_COPIES];
    if (copy.group + later_groups >= self.groups) return;
    memcpy(copy.to, copy.value, copy.bytes);
  }
}

unsigned emulated_partners() { return threads[threadIdx.x].partners; }

[[gnu::visibility("hidden")]] extern char __ehdr_start, _end;  // The linker's names for the ends of this library.
bool emulated_owns(const void* address) { return &__ehdr_start <= address && address < &_end; }

void emulated_fault(const char* format, ...) {
  int length = snprintf(launch->fault, sizeof launch->fault, "block %u, thread %u: ", blockIdx.x, threadIdx.x);
  va_list args;
  va_start(args, format);
  vsnprintf(launch->fault + length, sizeof launch->fault - length, format, args);
  siglongjmp(escape, 1);
}

// Runs the blocks that are left, or as many as fit in `nanoseconds` if that is set.
void emulated_run(Launch* wanted) {
  static char signal_stack[64 << 10];
  stack_t ours{signal_stack, 0, sizeof signal_stack}, theirs;
  struct sigaction action{}, saved[NSIG];
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaltstack(&ours, &theirs);
  for (int number : SIGNALS) sigaction(number, &action, &saved[number]);
  launch = wanted;
  gridDim.x = launch->blocks, blockDim.x = launch->threads;
  warp_count = (launch->threads + LANES - 1) / LANES;
  if (!sigsetjmp(escape, 1)) run_blocks();
  for (int number : SIGNALS) sigaction(number, &saved[number], 0);
  sigaltstack(&theirs, 0);
}

// What g++ calls from the checks of -fsanitize.
struct Site { const char* file; unsigned line; };
#define CHECK(name, fault) \
  void __ubsan_handle_##name##_abort(const Site* site) { emulated_fault(fault " on line %u", site->line); }
CHECK(type_mismatch_v1, "misaligned address")
CHECK(out_of_bounds, "an index is outside its array")
CHECK(add_overflow, "a signed integer overflows")
CHECK(sub_overflow, "a signed integer overflows")
CHECK(mul_overflow, "a signed integer overflows")
CHECK(negate_overflow, "a signed integer overflows")
CHECK(divrem_overflow, "a signed integer overflows")

}
