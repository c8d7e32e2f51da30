// The inner loops of tensor_core.py, which states the rule. Each adds a @ b to `total`.
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { OF_ZERO = -400 };  // so low that a product with zero never has the largest exponent

static inline uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

// A subnormal number has its format's `least` exponent.
static inline int exponent(float x, int least) {
  int stored = (int)(bits_of(x) >> 23 & 255) - 127;
  return x == 0 ? OF_ZERO : stored < least ? least : stored;
}

static inline double power_of_two(int n) {
  uint64_t bits = (uint64_t)(n + 1023) << 52;
  double x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

static inline float toward_zero(double x) {
  float nearest = (float)x;
  uint32_t bits = bits_of(nearest) - ((fabs(nearest) > fabs(x)) & (fabs(x) < 0x1p128));
  memcpy(&nearest, &bits, sizeof bits);
  return nearest;
}

// Doubles hold every product, and every block's sum, exactly.
void in_blocks(int M, int N, int K, const float a[M][K], const float b[K][N], float total[M][N],
               int block, int kept_bits, int least) {
  int b_exponent[block][N], top[N];
  double unit[N], sum[N];
  for (int start = 0; start < K; start += block) {
    for (int k = 0; k < block; k++)
      for (int n = 0; n < N; n++) b_exponent[k][n] = exponent(b[start + k][n], least);
    for (int m = 0; m < M; m++) {
      for (int n = 0; n < N; n++) top[n] = exponent(total[m][n], -126);
      for (int k = 0; k < block; k++) {
        int a_exponent = exponent(a[m][start + k], least);
        for (int n = 0; n < N; n++) {
          int product = a_exponent + b_exponent[k][n];
          top[n] = product > top[n] ? product : top[n];
        }
      }
      for (int n = 0; n < N; n++) {
        unit[n] = power_of_two(kept_bits - top[n]);
        sum[n] = 0.0 + trunc(total[m][n] * unit[n]);
      }
      for (int k = start; k < start + block; k++) {
        double factor = a[m][k];
        for (int n = 0; n < N; n++) sum[n] += trunc(factor * b[k][n] * unit[n]);
      }
      for (int n = 0; n < N; n++)
        total[m][n] = toward_zero(sum[n] * power_of_two(top[n] - kept_bits));
    }
  }
}

void in_a_chain(int M, int N, int K, const float a[M][K], const float b[K][N], float total[M][N]) {
  for (int m = 0; m < M; m++)
    for (int k = 0; k < K; k++) {
      float factor = a[m][k];
      for (int n = 0; n < N; n++) total[m][n] = fmaf(factor, b[k][n], total[m][n]);
    }
}
