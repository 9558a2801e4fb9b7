// The special function unit's own instructions, for operands that are never denormal. Each is within about an ulp,
// and flushes a denormal result.
#ifdef __CUDACC__
DEVICE float normal_reciprocal(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEVICE float normal_rsqrt(float x) { float y; asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
#else
DEVICE float normal_reciprocal(float x) { return host::flushed(1 / host::flushed(x)); }
DEVICE float normal_rsqrt(float x) { return rsqrtf(host::flushed(x)); }
#endif

DEVICE float logistic(float x) { return normal_reciprocal(1 + expf(-x)); }
DEVICE double logistic(double x) { return 1 / (1 + exp(-x)); }
