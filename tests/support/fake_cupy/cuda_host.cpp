// Runs a grid on the CPU: one block at a time, and within it, one warp as far as it can go before the next.
// That is the order in which a missing barrier does most harm. A thread takes a stack of its own only if it waits.
// A block that waits for the others is put aside, with its stacks and its shared memory, until they have had their turns.
#define HOST_SCHEDULER
#include "cuda_host.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

uint3 threadIdx, blockIdx, blockDim, gridDim;
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const void*, size_t);

namespace host {
char *dynamic_bytes, *dynamic_end;
void forget_copies(int thread);
enum Count { MMAS, BANK_CONFLICTS };

namespace {

constexpr int MOST_THREADS = 1024;
constexpr long STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;
constexpr Word GARBAGE = ~0ull;  // A NaN in every float type.

#ifdef __x86_64__
// swapcontext makes a system call each time, and this does not.
struct Context { void* top; };
extern "C" void host_switch(Context* save, Context* load);
asm(".text\n.hidden host_switch\nhost_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
void prepare(Context* context, char* stack, long bytes, void (*entry)()) {
  void** top = (void**)(stack + bytes);
  top[-1] = nullptr, top[-2] = (void*)entry, context->top = top - 8;
}
#else
typedef ucontext_t Context;
void host_switch(Context* save, Context* load) { swapcontext(save, load); }
void prepare(Context* context, char* stack, long bytes, void (*entry)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack, context->uc_stack.ss_size = bytes, context->uc_link = nullptr;
  makecontext(context, entry, 0);
}
#endif

enum State { NEW, READY, AT_BLOCK, AT_WARP, SPINNING, EXITED };
struct Thread {
  State state;
  int site;
  unsigned mask;
  Word word;
  const Word* received;
  Context context;
  char* frame;  // About where its stack ends.
};

Thread threads[MOST_THREADS];
Word exchanged[MOST_THREADS][32];  // What each meeting of a warp gave, under its lowest thread.
Context scheduler;
char *stacks, *declared, *declared_end;
Word* counts;
char fault[400];
void (*kernel)(const Word*);
const Word* arguments;
int step, votes;  // `step` leads from a thread to the next.

void suspend(State state) {
  threads[threadIdx.x].state = state, threads[threadIdx.x].frame = (char*)__builtin_frame_address(0);
  host_switch(&threads[threadIdx.x].context, &scheduler);
}

// Starts threads one after another on the same stack, until one of them waits.
void run_threads() {
  for (;;) {
    kernel(arguments);
    const unsigned next = threadIdx.x + step;
    if (next >= blockDim.x || next / 32 != threadIdx.x / 32 || threads[next].state != NEW) suspend(EXITED);
    threads[threadIdx.x].state = EXITED;
    threadIdx.x = next;
  }
}

// Staggered, or all tops share a cache set.
char* stack_top(int thread) { return stacks + (thread + 1) * STACK_BYTES - thread % 64 * 320; }

void resume(int thread) {
  if (threads[thread].state == NEW) {
    char* const bottom = stacks + thread * STACK_BYTES + GUARD_BYTES;
    prepare(&threads[thread].context, bottom, stack_top(thread) - bottom, run_threads);
  }
  threadIdx.x = thread;
  host_switch(&scheduler, &threads[thread].context);
}

bool report(int waiting, int other, const char* meeting) {
  const Thread& thread = threads[other];
  char instead[80] = "has exited";
  if (other >= (int)blockDim.x) strcpy(instead, "does not exist");
  else if (thread.state != EXITED) {
    const char* what = thread.state == AT_BLOCK ? "barrier" : "warp operation or mask";
    snprintf(instead, sizeof instead, "waits at another %s, in line %d", what, thread.site / 256);
  }
  snprintf(fault, sizeof fault, "divergent %s in line %d: thread %d of block %u waits for thread %d, which %s", meeting,
           threads[waiting].site / 256, waiting, blockIdx.x, other, instead);
  return false;
}

// The first thread that `thread` names in its mask, and that has not come to the same meeting, or -1.
int absent(int thread) {
  const Thread& waiting = threads[thread];
  for (int lane = 0, other = thread & ~31; lane < 32; lane++, other++) {
    if (!(waiting.mask >> lane & 1)) continue;
    const Thread& it = threads[other];
    if (other >= (int)blockDim.x || it.state != AT_WARP || it.site != waiting.site || it.mask != waiting.mask) return other;
  }
  return -1;
}

bool run_warp(int first) {
  const int count = min(32, (int)blockDim.x - first);
  for (bool moved = true; moved;) {
    for (int turn = 0; turn < count; turn++) {
      const int thread = first + (step > 0 ? turn : count - 1 - turn);
      if (threads[thread].state <= READY) resume(thread);
      if (*fault) return false;
    }
    moved = false;
    for (int thread = first; thread < first + count; thread++) {
      if (threads[thread].state != AT_WARP || absent(thread) >= 0) continue;
      for (int lane = 0; lane < 32; lane++) {
        Thread& member = threads[first + lane];
        const bool takes_part = threads[thread].mask >> lane & 1;
        exchanged[thread][lane] = takes_part ? member.word : GARBAGE;
        if (takes_part) member.state = READY, member.received = exchanged[thread];
      }
      moved = true;
    }
  }
  for (int thread = first; thread < first + count; thread++)
    if (threads[thread].state == AT_WARP) return report(thread, absent(thread), "warp operation");
  return true;
}

bool is_spinning;  // Whether the block that ran last has yet to end.
Word barriers;     // How many all blocks have passed.

bool run_block(bool is_new) {
  const int count = blockDim.x, warps = (count + 31) / 32;
  for (int thread = 0; thread < count; thread++)
    if (is_new) threads[thread].state = NEW, forget_copies(thread);
    else if (threads[thread].state == SPINNING) threads[thread].state = READY;
  for (;;) {
    for (int turn = 0; turn < warps; turn++)
      if (!run_warp(32 * (step > 0 ? turn : warps - 1 - turn))) return false;
    is_spinning = false;
    for (int thread = 0; thread < count; thread++) is_spinning |= threads[thread].state == SPINNING;
    if (is_spinning) return true;
    int waiting = 0;
    barriers++;
    while (waiting < count && threads[waiting].state == EXITED) waiting++;
    if (waiting == count) return true;
    for (int thread = 0; thread < count; thread++)
      if (threads[thread].state != AT_BLOCK || threads[thread].site != threads[waiting].site)
        return report(waiting, thread, "barrier");
    votes = 0;
    for (int thread = 0; thread < count; thread++) threads[thread].state = READY, votes += threads[thread].word;
  }
}

// Not memset, which AddressSanitizer would stop at the gaps that it keeps between variables.
void spoil(volatile Word* from, volatile Word* to) {
  while (from < to) *from++ = GARBAGE;
}

// Moves the block that has just run to `kept`, or back. With null, it only gives the size, in words.
long exchange_block(Word* kept, bool is_saving) {
  long size = 0;
  const auto move = [&](const void* from, const void* to) {
    for (volatile Word* at = (Word*)((Word)from & ~7ull); at < (Word*)to; at++, size++)
      if (kept && is_saving) kept[size] = *at;
      else if (kept) *at = kept[size];
  };
  move(threads, threads + blockDim.x), move(declared + 7, declared_end), move(dynamic_bytes, dynamic_end);
  for (unsigned thread = 0; thread < blockDim.x; thread++)
    if (threads[thread].state != EXITED) move(threads[thread].frame - 256, stack_top(thread));
  return size;
}

Word* put_aside() {
  Word* const kept = (Word*)malloc(sizeof(Word) * exchange_block(nullptr, true));
  exchange_block(kept, true);
  return kept;
}

// Runs the blocks that were put aside, round-robin, until all have ended. It frees them.
bool run_in_turns(Word** aside, bool reverse) {
  for (bool is_left = true; is_left;) {
    const Word before = barriers;
    is_left = false;
    for (unsigned turn = 0; turn < gridDim.x; turn++) {
      Word*& kept = aside[blockIdx.x = reverse ? gridDim.x - 1 - turn : turn];
      if (!kept) continue;
      exchange_block(kept, false), free(kept), kept = nullptr;
      if (!run_block(false)) return false;
      if (is_spinning) kept = put_aside(), is_left = true;
    }
    if (is_left && barriers == before) return strcpy(fault, "blocks wait for each other forever"), false;
  }
  return true;
}

}  // namespace

void await_other_blocks() { suspend(SPINNING); }

int meet_block(int site, bool vote) {
  threads[threadIdx.x].site = site, threads[threadIdx.x].word = vote;
  suspend(AT_BLOCK);
  return votes;
}

const Word* meet_warp(int site, unsigned mask, Word mine) {
  if (!(mask >> threadIdx.x % 32 & 1)) fail("the mask %#x in line %d leaves out its caller", mask, site / 256);
  Thread& thread = threads[threadIdx.x];
  thread.site = site, thread.mask = mask, thread.word = mine;
  suspend(AT_WARP);
  return thread.received;
}

void fail(const char* format, ...) {
  const int length = snprintf(fault, sizeof fault, "in thread %u of block %u, ", threadIdx.x, blockIdx.x);
  va_list values;
  va_start(values, format);
  vsnprintf(fault + length, sizeof fault - length, format, values);
  va_end(values);
  for (;;) suspend(EXITED);
}

// These compute in long double, so that rounding the result is nearly the only error.
constexpr long double PI = 3.14159265358979323846264338327950288L;

double rsqrt(double x) { return 1 / sqrtl(x); }

double sinpi(double x) {
  const double turn = remainder(x, 2), folded = fabs(turn) > 0.5 ? copysign(1, turn) - turn : turn;
  return folded == 0 ? copysign(0, x) : (double)sinl(PI * folded);
}

double cospi(double x) { return sinl(PI * (0.5L - fabs(remainder(x, 2)))); }

double erfinv(double x) {
  const long double size = fabs(x);
  if (!(size < 1)) return size == 1 ? x * INFINITY : NAN;
  // Newton's method. The logarithm of erfc is concave, so in the tail it converges from this bound above the root.
  long double y = size < 0.5 ? size * sqrtl(PI) / 2 : sqrtl(-logl(1 - size));
  for (long double change = 1; fabsl(change) > 1e-12L * y; y -= change) {
    const long double slope = 2 / sqrtl(PI) * expl(-y * y), rest = erfcl(y);
    change = (size < 0.5 ? erfl(y) - size : rest * logl((1 - size) / rest)) / slope;
  }
  return copysign((double)y, x);
}

// Gives null, or what went wrong. The module's shared memory lies from `shared` to `shared_end`.
// `events` gets the number of each `Count`.
extern "C" HOST_EXPORT const char* host_launch(void (*entry)(const Word*), const Word* words, unsigned blocks,
                                               unsigned count, bool reverse, Word shared, Word shared_end,
                                               Word dynamic, Word* events) {
  if (!stacks) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    stacks = (char*)mmap(nullptr, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    for (int thread = 0; thread < MOST_THREADS; thread++) mprotect(stacks + thread * STACK_BYTES, GUARD_BYTES, PROT_NONE);
  }
  kernel = entry, arguments = words, step = reverse ? -1 : 1, *fault = 0;
  gridDim = {blocks, 1, 1}, blockDim = {count, 1, 1};
  declared = (char*)shared, declared_end = (char*)shared_end, counts = events;
  free(dynamic_bytes);  // Exactly as many bytes as were asked for, so that the sanitiser sees the first one past them.
  if (posix_memalign((void**)&dynamic_bytes, 128, dynamic)) abort();
  dynamic_end = dynamic_bytes + dynamic;
  Word *from = (Word*)((shared + 7) & ~7ull), *to = (Word*)shared_end;
  Word** aside = nullptr;
  for (unsigned turn = 0; turn < blocks; turn++) {
    spoil(from, to);
    memset(dynamic_bytes, 0xff, dynamic);
    blockIdx.x = reverse ? blocks - 1 - turn : turn;
    if (!run_block(true)) break;
    if (is_spinning && !aside) aside = (Word**)calloc(blocks, sizeof *aside);
    if (is_spinning) aside[blockIdx.x] = put_aside();
    // Most of that memory is other kernels', so later blocks spoil only as much as the first one wrote.
    while (turn == 0 && !aside && from < to && *from == GARBAGE) from++;
    while (turn == 0 && !aside && from < to && to[-1] == GARBAGE) to--;
  }
  if (aside && !*fault) run_in_turns(aside, reverse);
  for (unsigned block = 0; aside && block < blocks; block++) free(aside[block]);
  free(aside);
  if (*fault && __asan_unpoison_memory_region) __asan_unpoison_memory_region(stacks, MOST_THREADS * STACK_BYTES);
  return *fault ? fault : nullptr;
}

// What -fsanitize=alignment,bounds calls. Both kinds of report begin with their place in the source.
struct Place { const char* file; unsigned line; };
extern "C" HOST_EXPORT void __ubsan_handle_type_mismatch_v1(void* place, void* address) {
  fail("line %u uses the misaligned address %p", ((Place*)place)->line, address);
}
extern "C" HOST_EXPORT void __ubsan_handle_out_of_bounds(void* place, void* index) {
  fail("line %u has the index %d, which is out of bounds", ((Place*)place)->line, (int)(long)index);
}

}  // namespace host

#include "tensor_cores.h"
