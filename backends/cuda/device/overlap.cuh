// Programmatic dependent launch: in a graph, a kernel may start while the one before it runs.
// Until it has called `await_earlier`, it may only prefetch. Launched in any other way, it does not wait.

// Fetches the first BYTES of a buffer into the L2 cache, in pieces that all warps of the grid share.
template <u32 BYTES> DEVICE void prefetch(const void* from) {
  constexpr u32 PIECE = 4096;
  static_assert(BYTES % PIECE == 0);
  const u32 warps = blockDim.x / 32;
  if (threadIdx.x % 32 == 0)
    for (u64 at = ((u64)blockIdx.x * warps + threadIdx.x / 32) * PIECE; at < BYTES; at += (u64)gridDim.x * warps * PIECE) {
#if __CUDA_ARCH__ >= 900
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((const u8*)from + at), "n"(PIECE));
#elif !defined(__CUDACC__)
      (void)((const volatile u8*)from)[at + PIECE - 1];  // So that the sanitiser sees it.
#endif
    }
}

// Waits until the kernel before has ended, and lets the next one start.
DEVICE void await_earlier() {
#if __CUDA_ARCH__ >= 900
  // The compiler takes a `const __restrict__` buffer never to change, and may move its loads up past a lone wait.
  // It moves none past a loop whose end it cannot foresee.
  do asm volatile("griddepcontrol.wait;" ::: "memory");
  while (clock64() == -1);
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
