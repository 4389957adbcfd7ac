/* HalfMul multiplies float16 tensors, with a planted fault: it truncates where it should round to nearest.
 * Compile with -DROUND=rint to mend it. */
#include <math.h>

#include "fakelowp.h"

#ifndef ROUND
#define ROUND trunc
#endif

static double widen(uint16_t half) {
  int exponent = half >> 10 & 31, mantissa = half & 1023;
  double magnitude = exponent == 31 ? (mantissa ? NAN : INFINITY)
                     : exponent     ? ldexp(1024 + mantissa, exponent - 25)
                                    : ldexp(mantissa, -24);
  return half >> 15 ? -magnitude : magnitude;
}

static uint16_t narrow(double value) {
  int sign = signbit(value) ? 0x8000 : 0;
  if (isnan(value)) return 0x7e00;
  if (isinf(value)) return sign | 0x7c00;
  double magnitude = fmin(fabs(value), 65535); /* anything larger rounds as this does */
  int exponent = magnitude < 0x1p-14 ? -14 : ilogb(magnitude);
  /* A mantissa that rounds up to 2048 carries into the exponent, as it should. */
  return sign | ((exponent + 14) * 1024 + (int)ROUND(ldexp(magnitude, 10 - exponent)));
}

static int infer(flp_call *call) {
  const flp_tensor *a = &call->inputs[0], *b = &call->inputs[1];
  if (!flp_is(a, FLP_FLOAT, 16) || !flp_is(b, FLP_FLOAT, 16)) return flp_decline(call, "it needs floats");
  if (a->ndim != b->ndim || memcmp(a->shape, b->shape, a->ndim * sizeof *a->shape))
    return flp_decline(call, "it does not broadcast");
  return FLP_OK;
}

static int forward(flp_call *call) {
  const uint16_t *a = call->inputs[0].data, *b = call->inputs[1].data;
  uint16_t *y = call->outputs[0].data;
  for (int64_t i = 0, size = flp_size(call->outputs); i < size; i++) y[i] = narrow(widen(a[i]) * widen(b[i]));
  return FLP_OK;
}

FLP_LIBRARY(library) {
  library->add_operator(&(flp_operator){
      .name = "HalfMul", .num_inputs = 2, .num_outputs = 1, .dtypes = "float16", .baseline = "Mul",
      .infer = infer, .cpu = {.forward = forward}});
  return FLP_OK;
}
