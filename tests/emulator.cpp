// Runs one kernel of loopcost.fuse on a CPU. tests/emulator.py says how it is used.
//
// Each thread is a coroutine. A warp runs alone until all of its threads wait for the whole block,
// and each of its threads runs alone until it waits for the warp. So a thread that reads too early
// gets a stale value, in one order of the threads or in the other.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

struct Place { int x; };
Place threadIdx, blockIdx;
void run_the_kernel(void** buffers);

enum State { READY, WAITS_FOR_ITS_WARP, WAITS_FOR_THE_BLOCK, DONE };
struct Thread { ucontext_t context; State state; unsigned offered; std::vector<char> stack; };
static std::vector<Thread> threads;
static std::vector<void*> buffers;
static ucontext_t scheduler;

static void wait(State state) {
  threads[threadIdx.x].state = state;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}
void __syncthreads() { wait(WAITS_FOR_THE_BLOCK); }
void __syncwarp() { wait(WAITS_FOR_ITS_WARP); }
unsigned __shfl_sync(unsigned, unsigned word, int lane) {
  threads[threadIdx.x].offered = word;
  __syncwarp();
  word = threads.at(threadIdx.x / 32 * 32 + lane % 32).offered;
  __syncwarp();
  return word;
}

// The state that these threads share. On a card, threads that wait for different things hang.
static State agreed(int first, int end) {
  for (int t = first; t < end; t++)
    if (threads[t].state != threads[first].state) std::fputs("threads diverge\n", stderr), std::abort();
  return threads[first].state;
}

static void run_a_block(bool backwards) {
  const int count = threads.size(), warps = (count + 31) / 32;
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    makecontext(&thread.context, [] { run_the_kernel(buffers.data()); wait(DONE); }, 0);
    thread.context.uc_stack.ss_size = 0;  // Or the sanitizer wipes its shadow at every switch.
  }
  do {
    for (int w = 0; w < warps; w++) {
      const int first = 32 * (backwards ? warps - 1 - w : w), end = std::min(first + 32, count);
      do {
        for (int t = first; t < end; t++) {
          threadIdx.x = backwards ? first + end - 1 - t : t;
          swapcontext(&scheduler, &threads[threadIdx.x].context);
        }
      } while (agreed(first, end) == WAITS_FOR_ITS_WARP);
    }
  } while (agreed(0, count) != DONE);
}

// The arguments are: blocks, threads in a block, 1 to go backwards, and a file for each buffer.
int main(int count, char** arguments) {
  const int blocks = std::atoi(arguments[1]), backwards = std::atoi(arguments[3]);
  threads.resize(std::atoi(arguments[2]));
  for (Thread& thread : threads) thread.stack.resize(1 << 18);
  std::vector<std::vector<char>> files;
  for (int i = 4; i < count; i++) {
    std::ifstream file(arguments[i], std::ios::binary | std::ios::ate);
    files.emplace_back(file.tellg());
    file.seekg(0).read(files.back().data(), files.back().size());
    buffers.push_back(files.back().data());
  }
  for (int b = 0; b < blocks; b++) blockIdx.x = backwards ? blocks - 1 - b : b, run_a_block(backwards);
  for (int i = 4; i < count; i++)
    std::ofstream(arguments[i], std::ios::binary).write(files[i - 4].data(), files[i - 4].size());
}
