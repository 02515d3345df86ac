// Runs a grid of CUDA threads on the CPU, with a fibre for each thread of a block.
//
// Blocks run one after the other. Their threads take turns upwards in one block and downwards in
// the next, so that a missing barrier changes the result.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include <utility>

#include "cuda.h"

Position threadIdx, blockIdx;

namespace {

const int MOST_THREADS = 1024, STACK_BYTES = 1 << 18;
const int MOST_ARGUMENTS = 512;  // a launch has 4 KiB for them

struct Barrier { int waiting; long rounds; };
struct Fibre { jmp_buf place; bool exists, is_done; char offered[8]; };

Fibre fibres[MOST_THREADS];
char stacks[MOST_THREADS][STACK_BYTES];
jmp_buf scheduler;
Barrier block, warps[MOST_THREADS / 32];
int block_size;
long events;
void (*kernel)(...);
void *arguments[MOST_ARGUMENTS];
const char *fault;

void pause() {
  if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void wait_at(Barrier &barrier, int threads) {
  long round = barrier.rounds;
  events++;
  if (++barrier.waiting == threads) barrier.waiting = 0, barrier.rounds++;
  do pause(); while (barrier.rounds == round);
  events++;
}

// On Linux, a function ignores any arguments beyond its own.
template <size_t... I> void call(std::index_sequence<I...>) { kernel(arguments[I]...); }

void run_forever() {
  for (;;) {
    call(std::make_index_sequence<MOST_ARGUMENTS>());
    fibres[threadIdx.x].is_done = true;
    events++;
    pause();
  }
}

void resume(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibres[thread].exists) _longjmp(fibres[thread].place, 1);
  fibres[thread].exists = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stacks[thread], start.uc_stack.ss_size = STACK_BYTES;
  makecontext(&start, run_forever, 0);
  setcontext(&start);
}

void run_block() {
  for (int thread = 0; thread < block_size; thread++) fibres[thread].is_done = false;
  for (int running = block_size; running && !fault;) {
    long before = events;
    for (int turn = 0; turn < block_size; turn++) {
      int thread = blockIdx.x % 2 ? block_size - 1 - turn : turn;
      if (!fibres[thread].is_done) resume(thread), running -= fibres[thread].is_done;
    }
    if (events == before) fault = "some threads never reach a barrier or a shuffle";
  }
}

}  // namespace

void __syncthreads() { wait_at(block, block_size); }

void exchange(void *value, int bytes, int lane) {
  int warp = threadIdx.x / 32;
  memcpy(fibres[threadIdx.x].offered, value, bytes);
  wait_at(warps[warp], 32);
  memcpy(value, fibres[warp * 32 + lane].offered, bytes);
  wait_at(warps[warp], 32);
}

void *check_alignment(const void *address, int bytes) {
  if ((size_t)address % bytes) fault = "a misaligned access";
  return (void *)address;
}

// Gives what went wrong, or null.
extern "C" const char *launch(void (*function)(...), void **pointers, int count, int blocks,
                              int threads) {
  if (count > MOST_ARGUMENTS) return "too many arguments";
  memcpy(arguments, pointers, count * sizeof *pointers);
  kernel = function, block_size = threads, fault = nullptr;
  for (blockIdx.x = 0; blockIdx.x < blocks && !fault; blockIdx.x++) run_block();
  if (fault) {
    for (Fibre &fibre : fibres) fibre.exists = false;
    memset(&block, 0, sizeof block), memset(warps, 0, sizeof warps);
  }
  return fault;
}
