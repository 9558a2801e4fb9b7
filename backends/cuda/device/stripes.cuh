#include "core.cuh"
// A team of TEAM threads that lie WIDTH apart holds a tile of TEAM * ITEMS values in one of two ways. In stripes, which
// suit memory, a member has the places `item * TEAM + member`. In runs, it has the places `member * ITEMS + item`.
// This turns one into the other. All THREADS of the block must call it.
template <int THREADS, int TEAM, int WIDTH, class T, int ITEMS> DEVICE void redeal(T (&values)[ITEMS], bool to_runs) {
  if constexpr (TEAM > 1 && ITEMS > 1) {
    __shared__ T slots[THREADS * ITEMS / 32 * (32 + WIDTH)];  // The padding spreads runs over the banks.
    const int member = threadIdx.x / WIDTH % TEAM;
    const int first = threadIdx.x / (TEAM * WIDTH) * (TEAM * WIDTH * ITEMS) + threadIdx.x % WIDTH;
    const auto slot = [&](int item, bool in_runs) {
      const u32 at = first + (in_runs ? member * ITEMS + item : item * TEAM + member) * WIDTH;
      return at + at / 32 * WIDTH;
    };
#pragma unroll
    for (int item = 0; item < ITEMS; item++) slots[slot(item, !to_runs)] = values[item];
    __syncthreads();
#pragma unroll
    for (int item = 0; item < ITEMS; item++) values[item] = slots[slot(item, to_runs)];
    __syncthreads();
  }
}
