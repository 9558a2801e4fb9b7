// Combines the values of a team of TEAM threads that lie STEP apart, and gives every member the result.
// All threads of the block must call it. A team that spans warps passes one partial result for each through `shared`.
template <class Op, int TEAM, int STEP, class T> DEVICE T combine_team(T value, T* shared) {
  constexpr int SPAN = TEAM * STEP, IN_WARP = SPAN < 32 ? SPAN : 32;
#pragma unroll
  for (int gap = IN_WARP / 2; gap >= STEP; gap /= 2) value = Op::of(value, (T)__shfl_xor_sync(FULL_WARP, value, gap));
  if (SPAN > 32 && TEAM > 1) {
    constexpr int GAP = STEP > 32 ? STEP : 32;
    const int first = threadIdx.x / SPAN * SPAN + threadIdx.x % STEP;
    shared[threadIdx.x] = value;
    __syncthreads();
    value = shared[first];
#pragma unroll
    for (int other = GAP; other < SPAN; other += GAP) value = Op::of(value, shared[first + other]);
    __syncthreads();
  }
  return value;
}
