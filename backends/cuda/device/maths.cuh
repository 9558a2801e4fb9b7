// The special function unit's own instructions, for operands that are never denormal. Each is within about an ulp,
// and flushes a denormal result.
#ifdef __CUDACC__
DEVICE float normal_reciprocal(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEVICE float normal_rsqrt(float x) { float y; asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEVICE float normal_exp2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
DEVICE float short_divide(float a, float b) { float y; asm("div.full.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
#else
DEVICE float normal_exp2(float x) { return host::flushed(exp2f(x)); }
DEVICE float short_divide(float a, float b) { return a * (1 / (double)b); }
DEVICE float normal_reciprocal(float x) { return host::flushed(1 / host::flushed(x)); }
DEVICE float normal_rsqrt(float x) { return rsqrtf(host::flushed(x)); }
#endif

// For results that are rounded to 16 bits. No quotient of two bfloat16s is within two ulps of a tie between normal ones.
DEVICE float short_exp(float x) { return normal_exp2(x * 1.44269504f); }
DEVICE float short_logistic(float x) { return normal_reciprocal(1 + short_exp(-x)); }

DEVICE float logistic(float x) { return normal_reciprocal(1 + expf(-x)); }
DEVICE double logistic(double x) { return 1 / (1 + exp(-x)); }
