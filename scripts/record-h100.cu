// The instructions that scripts/record-h100 records. Operands travel as 32-bit words, whatever their format.
#include <cstdint>
#include <cuda_fp8.h>

// One instruction takes 8 words of each row of A and of each column of B, and gives 8 columns.
#define D_f32 "{%0, %1, %2, %3}"
#define D_f16 "{%0, %1}"
#define REGISTERS "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

#define UNIT(in, out, k, transposition)                                                                   \
  struct in##_##out {                                                                                     \
    static constexpr bool halves = #out[1] == '1';                                                        \
    static __device__ void mma(uint32_t *d, uint32_t *a, uint32_t b0, uint32_t b1) {                      \
      asm volatile("mma.sync.aligned.m16n8k" #k ".row.col." #out "." #in "." #in "." #out " " D_##out     \
                   ", {%4, %5, %6, %7}, {%8, %9}, " D_##out ";"                                           \
                   : REGISTERS, "r"(b0), "r"(b1));                                                        \
    }                                                                                                     \
    static __device__ void wgmma(uint32_t *d, uint32_t *a, uint64_t b) {                                  \
      asm volatile("wgmma.fence.sync.aligned;"                                                            \
                   "wgmma.mma_async.sync.aligned.m64n8k" #k "." #out "." #in "." #in " " D_##out          \
                   ", {%4, %5, %6, %7}, %8, 1, 1, 1" transposition ";"                                    \
                   "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"                    \
                   : REGISTERS, "l"(b) : "memory");                                                       \
    }                                                                                                     \
  };                                                                                                      \
  extern "C" int multiply_##in##_##out(uint32_t *a, uint32_t *b, uint32_t *c, int tiles, int words,       \
                                       int by_wgmma) {                                                    \
    multiply<in##_##out><<<tiles, 128>>>(a, b, c, words, by_wgmma);                                       \
    return cudaDeviceSynchronize();                                                                       \
  }

// C += A B for one tile, by a chain of instructions. A has 64 rows and B 8 columns, each of `words` words.
template <class Unit>
__global__ void multiply(const uint32_t *A, const uint32_t *B, uint32_t *C, int words, int by_wgmma) {
  __shared__ __align__(128) uint32_t staged[64];
  int thread = threadIdx.x, column = thread % 32 / 4, row = thread / 32 * 16 + column, word = thread % 4;
  A += (blockIdx.x * 64 + row) * words + word;
  B += (blockIdx.x * 8 + column) * words + word;
  C += (blockIdx.x * 64 + row) * (Unit::halves ? 4 : 8) + word * (Unit::halves ? 1 : 2);
  constexpr int count = Unit::halves ? 2 : 4;
  const int places[4] = {0, Unit::halves ? 32 : 1, 64, 65};
  uint32_t d[4] = {};
  for (int i = 0; i < count; i++) d[i] = C[places[i]];
  for (int k = 0; k < words; k += 8) {
    uint32_t a[4] = {A[k], A[8 * words + k], A[k + 4], A[8 * words + k + 4]};
    if (!by_wgmma) {
      Unit::mma(d, a, B[k], B[k + 4]);
      continue;
    }
    // wgmma reads B from shared memory, as two matrices of 8 columns by 16 bytes that lie 128 bytes apart.
    if (thread < 32) staged[thread] = B[k], staged[32 + thread] = B[k + 4];
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    Unit::wgmma(d, a, (__cvta_generic_to_shared(staged) & 0x3FFFF) >> 4 | 8ull << 16 | 8ull << 32);
    __syncthreads();
  }
  for (int i = 0; i < count; i++) C[places[i]] = d[i];
}

UNIT(f16, f32, 16, ", 0")
UNIT(f16, f16, 16, ", 0")
UNIT(bf16, f32, 16, ", 0")
UNIT(tf32, f32, 8, "")
UNIT(e4m3, f32, 32, "")
UNIT(e4m3, f16, 32, "")
UNIT(e5m2, f32, 32, "")
UNIT(e5m2, f16, 32, "")

__global__ void convert_all(uint8_t *codes, __nv_fp8_interpretation_t format) {
  uint32_t bits = blockIdx.x * blockDim.x + threadIdx.x;
  codes[bits] = __nv_cvt_float_to_fp8(__uint_as_float(bits), __NV_SATFINITE, format);  // cvt.rn.satfinite
}

// The fp8 code of each of the 2^32 float32 bit patterns.
extern "C" int convert(uint8_t *codes, int to_e4m3) {
  convert_all<<<1 << 22, 1 << 10>>>(codes, to_e4m3 ? __NV_E4M3 : __NV_E5M2);
  return cudaDeviceSynchronize();
}
