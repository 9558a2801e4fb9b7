// The blocks of a cooperative launch are all resident at once, so they can wait for each other.
// `state[0]` counts their arrivals, from 0. All threads of the grid must make each call, after a barrier of their block.
struct Grid {
  u32* state;
  u32 expected = 0;

  // After the block's next barrier, its threads see all that any block wrote before this one.
  __device__ __forceinline__ void barrier() {
    expected += gridDim.x;
    if (threadIdx.x != 0) return;
#ifdef __CUDACC__
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(state) : "memory");
    u32 arrived;
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(arrived) : "l"(state) : "memory");
    while ((i32)(arrived - expected) < 0);
#else
    for (atomicAdd(state, 1u); (i32)(*(volatile u32*)state - expected) < 0;) host::await_other_blocks();
#endif
  }

  // The host may set the flag between two blocks' looks at it, so one block looks for all.
  __device__ __forceinline__ bool is_stopped(const volatile u32* stop) {
    if (blockIdx.x == 0 && threadIdx.x == 0) state[1] = *stop;
    barrier();
    const bool stopped = __syncthreads_or(threadIdx.x == 0 && *(volatile u32*)(state + 1));
    barrier();
    __syncthreads();
    return stopped;
  }
};

// Copies between a buffer and a block's replica of it.
template <class T> DEVICE void copy_in_block(T* to, const T* from, u32 count) {
  for (u32 at = threadIdx.x; at < count; at += blockDim.x) to[at] = from[at];
}
