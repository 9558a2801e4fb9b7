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

// As that, for each of a thread's lanes, but only a team's first member gets the results. After the shuffles, one
// member speaks for each warp. The others' places in `shared` take further lanes, which so share their barriers.
template <class Op, int TEAM, int STEP, class T, int LANES> DEVICE void combine_teams(T (&values)[LANES], T* shared) {
  constexpr int SPAN = TEAM * STEP, GAP = STEP > 32 ? STEP : 32, AT_ONCE = GAP / STEP;
#pragma unroll
  for (int lane = 0; lane < LANES; lane++)
    values[lane] = combine_team<Op, (TEAM < AT_ONCE ? TEAM : AT_ONCE), STEP>(values[lane], shared);
#pragma unroll
  for (int first = 0; SPAN > GAP && first < LANES; first += AT_ONCE) {
    const int count = LANES - first < AT_ONCE ? LANES - first : AT_ONCE;
#pragma unroll
    for (int i = 0; i < count; i++)
      if (threadIdx.x % GAP < STEP) shared[threadIdx.x + i * STEP] = values[first + i];
    __syncthreads();
    if (threadIdx.x % SPAN < STEP) {
#pragma unroll
      for (int i = 0; i < count; i++)
#pragma unroll
        for (int other = GAP; other < SPAN; other += GAP)
          values[first + i] = Op::of(values[first + i], shared[threadIdx.x + i * STEP + other]);
    }
    __syncthreads();
  }
}

// The result of this thread's team of WARPS warps, given that of each warp of the block.
template <class Op, int WARPS, class T> DEVICE T combine_warps(const T* shared) {
  const Pack<T, WARPS> parts = load<WARPS>(shared + threadIdx.x / (32 * WARPS) * WARPS);
  T value = parts.at[0];
#pragma unroll
  for (int warp = 1; warp < WARPS; warp++) value = Op::of(value, parts.at[warp]);
  return value;
}
