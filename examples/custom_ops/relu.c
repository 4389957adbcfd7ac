/* MyRelu is Relu on float32. MyStatefulRelu also gives the largest value that it has ever seen, as a
 * calibrating kernel would. MyNoisyRelu adds Gaussian noise to its input first. */
#include <math.h>
#include <stdlib.h>

#include "fakelowp.h"

static float relu(float x) { return x < 0 ? 0 : x; }

static int infer(flp_call *call) {
  if (!flp_is(&call->inputs[0], FLP_FLOAT, 32)) return flp_decline(call, "it needs floats");
  if (call->num_outputs == 2) call->outputs[1].ndim = 0;
  return FLP_OK;
}

static int forward(flp_call *call) {
  const float *x = call->inputs[0].data;
  float *y = call->outputs[0].data;
  for (int64_t i = 0, size = flp_size(call->inputs); i < size; i++) y[i] = relu(x[i]);
  return FLP_OK;
}

/* It reads the output, not the input, so it suits the noisy operator too. */
static int backward(flp_call *call) {
  const float *y = call->outputs[0].data, *dy = call->output_gradients[0].data;
  float *dx = call->input_gradients[0].data;
  for (int64_t i = 0, size = flp_size(call->inputs); i < size; i++) dx[i] = y[i] > 0 ? dy[i] : 0;
  return FLP_OK;
}

static int create_peak(flp_call *call) {
  call->state = calloc(1, sizeof(float));
  return call->state ? FLP_OK : flp_fail(call, "out of memory");
}

static int forward_with_peak(flp_call *call) {
  const float *x = call->inputs[0].data;
  float *peak = call->state;
  for (int64_t i = 0, size = flp_size(call->inputs); i < size; i++) *peak = fmaxf(*peak, x[i]);
  *(float *)call->outputs[1].data = *peak;
  return forward(call);
}

/* Box and Muller's method. */
static double gaussian(flp_call *call) {
  double radius = sqrt(-2 * log(1 - flp_uniform(call)));
  return radius * cos(6.283185307179586 * flp_uniform(call));
}

static int forward_with_noise(flp_call *call) {
  const float *x = call->inputs[0].data;
  float *y = call->outputs[0].data;
  double sigma = flp_number(call->attributes, "sigma", 1);
  if (sigma < 0) return flp_fail(call, "sigma is %g, and must not be negative", sigma);
  for (int64_t i = 0, size = flp_size(call->inputs); i < size; i++)
    y[i] = relu((float)(x[i] + sigma * gaussian(call)));
  return FLP_OK;
}

FLP_LIBRARY(library) {
  library->add_operator(&(flp_operator){
      .name = "MyRelu", .num_inputs = 1, .num_outputs = 1, .baseline = "Relu", .infer = infer,
      .cpu = {.forward = forward, .backward = backward}});
  library->add_operator(&(flp_operator){
      .name = "MyStatefulRelu", .num_inputs = 1, .num_outputs = 2, .baseline = "Relu", .infer = infer,
      .cpu = {.forward = forward_with_peak, .backward = backward, .create = create_peak, .destroy = free}});
  library->add_operator(&(flp_operator){
      .name = "MyNoisyRelu", .num_inputs = 1, .num_outputs = 1, .attributes = "sigma", .infer = infer,
      .cpu = {.forward = forward_with_noise, .backward = backward}});
  return FLP_OK;
}
