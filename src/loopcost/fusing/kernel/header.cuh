// What every kernel of loopcost.fuse starts with.
template <class T> struct alignas(2 * sizeof(T)) Complex { T re, im; };

template <class To, class From> __device__ inline To bits_as(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

// XLA aligns every buffer so. Knowing it, the compiler moves four floats with one instruction.
template <class T> __device__ inline T* aligned(T* p) { return (T*)__builtin_assume_aligned(p, 16); }

// Reducing an angle over 105,615 takes a hundred instructions, of which one copy will do.
__device__ __noinline__ float far_sin(float x) { return sinf(x); }
__device__ __noinline__ float far_cos(float x) { return cosf(x); }
__device__ inline float sinef(float x) { return fabsf(x) >= 105615.f ? far_sin(x) : sinf(x); }
__device__ inline float cosinef(float x) { return fabsf(x) >= 105615.f ? far_cos(x) : cosf(x); }
__device__ inline double sine(double x) { return sin(x); }
__device__ inline double cosine(double x) { return cos(x); }

// The value that another thread of this warp has.
template <class T> __device__ inline T from_lane(T x, int lane) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &x, sizeof x);
  for (unsigned& word : words) word = __shfl_sync(~0u, word, lane);
  memcpy(&x, words, sizeof x);
  return x;
}

// Smith's division, which does not overflow early. Zeros and infinities are as in C99, and in XLA.
template <class T> __device__ inline Complex<T> quotient(Complex<T> a, Complex<T> b) {
  const bool turned = fabs(b.re) < fabs(b.im);
  const T ratio = turned ? b.re / b.im : b.im / b.re, inf = bits_as<float>(0x7f800000u);
  const T scale = turned ? b.im + b.re * ratio : b.re + b.im * ratio;
  const Complex<T> q = {(turned ? a.re * ratio + a.im : a.re + a.im * ratio) / scale,
                        (turned ? a.im * ratio - a.re : a.im - a.re * ratio) / scale};
  if (q.re == q.re || q.im == q.im) return q;
  if (b.re == 0 && b.im == 0) return {copysign(inf, b.re) * a.re, copysign(inf, b.re) * a.im};
  const auto is_finite = [=](Complex<T> z) { return fabs(z.re) < inf && fabs(z.im) < inf; };
  const auto is_inf = [=](Complex<T> z) { return fabs(z.re) == inf || fabs(z.im) == inf; };
  const auto unit = [=](T x) { return copysign(T(fabs(x) == inf), x); };
  T size = 0;
  if (is_inf(a) && is_finite(b)) a = {unit(a.re), unit(a.im)}, size = inf;
  else if (is_finite(a) && is_inf(b)) b = {unit(b.re), unit(b.im)};
  else return q;
  return {size * (a.re * b.re + a.im * b.im), size * (a.im * b.re - a.re * b.im)};
}

__device__ inline float from_bfloat16(unsigned short x) { return bits_as<float>((unsigned)x << 16); }
__device__ inline unsigned short to_bfloat16(float x) {
  const unsigned bits = bits_as<unsigned>(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // A tie goes to the even one.
}

#ifdef __CUDA_ARCH__
__device__ inline float from_float16(unsigned short x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}
__device__ inline unsigned short to_float16(float x) {
  unsigned short y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}
__device__ inline void prefetch(const void* p) { asm volatile("prefetch.global.L1 [%0];" ::"l"(p)); }
#endif
