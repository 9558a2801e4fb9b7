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

// As that, for each of a thread's lanes, but only a team's first member gets the results. In a warp, each shuffle
// halves the lanes that a member looks after (a reduce-scatter), and at the end the first member gathers them.
template <class Op, int TEAM, int STEP, class T, int LANES> DEVICE void combine_teams(T (&values)[LANES], T* shared) {
  constexpr int SPAN = TEAM * STEP, GAP = STEP > 32 ? STEP : 32, IN_WARP = TEAM < GAP / STEP ? TEAM : GAP / STEP;
  constexpr int SHARERS = IN_WARP < LANES ? IN_WARP : LANES, OWN = LANES / SHARERS;
#pragma unroll
  for (int bit = 1; bit < SHARERS; bit *= 2) {
    const bool is_upper = threadIdx.x & bit * STEP;
#pragma unroll
    for (int i = 0; i < LANES / 2; i++) {
      if (i >= LANES / 2 / bit) continue;
      const T lower = values[i], upper = values[i + LANES / 2 / bit];
      values[i] = Op::of(is_upper ? upper : lower, (T)__shfl_xor_sync(FULL_WARP, is_upper ? lower : upper, bit * STEP));
    }
  }
#pragma unroll
  for (int bit = SHARERS; bit < IN_WARP; bit *= 2)
    values[0] = Op::of(values[0], (T)__shfl_xor_sync(FULL_WARP, values[0], bit * STEP));
#pragma unroll
  for (int i = 0; SPAN > GAP && i < OWN; i++) {
    shared[threadIdx.x] = values[i];
    __syncthreads();
    if (threadIdx.x % SPAN < GAP) {
#pragma unroll
      for (int other = GAP; other < SPAN; other += GAP) values[i] = Op::of(values[i], shared[threadIdx.x + other]);
    }
    __syncthreads();
  }
#pragma unroll
  for (int bit = SHARERS / 2; bit > 0; bit /= 2)
#pragma unroll
    for (int i = 0; i < LANES / 2; i++)
      if (i < LANES / 2 / bit) values[i + LANES / 2 / bit] = (T)__shfl_xor_sync(FULL_WARP, values[i], bit * STEP);
}

// The result of this thread's team of WARPS warps, given that of each warp of the block.
template <class Op, int WARPS, class T> DEVICE T combine_warps(const T* shared) {
  const Pack<T, WARPS> parts = load<WARPS>(shared + threadIdx.x / (32 * WARPS) * WARPS);
  T value = parts.at[0];
#pragma unroll
  for (int warp = 1; warp < WARPS; warp++) value = Op::of(value, parts.at[warp]);
  return value;
}
