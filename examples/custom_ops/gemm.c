/* MyGemm multiplies two float32 matrices. MyStatefulGemm also counts its calls, in a second output. */
#include <stdlib.h>

#include "fakelowp.h"

/* A matrix that may be read transposed. */
typedef struct {
  const float *data;
  int64_t row_step, column_step;
} view;

static view plain(const flp_tensor *matrix) { return (view){matrix->data, matrix->shape[1], 1}; }

static view transposed(const flp_tensor *matrix) { return (view){matrix->data, 1, matrix->shape[1]}; }

static void multiply(view left, view right, int64_t depth, flp_tensor *result) {
  float *out = result->data;
  for (int64_t i = 0; i < result->shape[0]; i++)
    for (int64_t j = 0; j < result->shape[1]; j++) {
      float sum = 0;
      for (int64_t k = 0; k < depth; k++)
        sum += left.data[i * left.row_step + k * left.column_step] *
               right.data[k * right.row_step + j * right.column_step];
      *out++ = sum;
    }
}

static int infer(flp_call *call) {
  const flp_tensor *a = &call->inputs[0], *b = &call->inputs[1];
  if (!flp_is(a, FLP_FLOAT, 32) || !flp_is(b, FLP_FLOAT, 32)) return flp_decline(call, "it needs floats");
  if (a->ndim != 2 || b->ndim != 2) return flp_decline(call, "it needs two matrices");
  if (a->shape[1] != b->shape[0])
    return flp_decline(call, "%lld columns cannot meet %lld rows", (long long)a->shape[1],
                       (long long)b->shape[0]);
  call->outputs[0].shape[1] = b->shape[1];
  return FLP_OK;
}

static int forward(flp_call *call) {
  const flp_tensor *a = &call->inputs[0], *b = &call->inputs[1];
  multiply(plain(a), plain(b), a->shape[1], &call->outputs[0]);
  return FLP_OK;
}

static int backward(flp_call *call) {
  const flp_tensor *a = &call->inputs[0], *b = &call->inputs[1], *dy = &call->output_gradients[0];
  multiply(plain(dy), transposed(b), b->shape[1], &call->input_gradients[0]);
  multiply(transposed(a), plain(dy), a->shape[0], &call->input_gradients[1]);
  return FLP_OK;
}

static int create_counter(flp_call *call) {
  int64_t *calls = call->state = malloc(sizeof *calls);
  if (!calls) return flp_fail(call, "out of memory");
  *calls = (int64_t)flp_number(call->attributes, "start", 0);
  return FLP_OK;
}

static int infer_with_count(flp_call *call) {
  flp_tensor *count = &call->outputs[1];
  count->ndim = 0;
  count->dtype.code = FLP_INT;
  count->dtype.bits = 64;
  return infer(call);
}

static int forward_with_count(flp_call *call) {
  *(int64_t *)call->outputs[1].data = ++*(int64_t *)call->state;
  return forward(call);
}

FLP_LIBRARY(library) {
  library->add_operator(&(flp_operator){
      .name = "MyGemm", .num_inputs = 2, .num_outputs = 1, .baseline = "MatMul", .infer = infer,
      .cpu = {.forward = forward, .backward = backward}});
  library->add_operator(&(flp_operator){
      .name = "MyStatefulGemm", .num_inputs = 2, .num_outputs = 2, .attributes = "start",
      .baseline = "MatMul", .infer = infer_with_count,
      .cpu = {.forward = forward_with_count, .backward = backward, .create = create_counter, .destroy = free}});
  return FLP_OK;
}
