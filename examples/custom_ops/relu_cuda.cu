// MyDeviceRelu is one operator with two implementations: a loop for the CPU, and a kernel for CUDA.
#include <cuda_runtime.h>

#include "fakelowp.h"

namespace {

// Both directions are this: forward passes x where x is not negative, and backward passes dy where x is positive.
template <bool backward>
__host__ __device__ float gate(float x, float passed) {
  return (backward ? x <= 0 : x < 0) ? 0 : passed;
}

template <bool backward>
__global__ void gate_all(const float *x, const float *passed, float *result, int64_t size) {
  int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < size) result[i] = gate<backward>(x[i], passed[i]);
}

template <bool backward, bool cuda>
int run(flp_call *call) {
  if (!flp_is(call->inputs, FLP_FLOAT, 32)) return flp_decline(call, "it needs floats");
  auto x = static_cast<const float *>(call->inputs[0].data);
  auto passed = backward ? static_cast<const float *>(call->output_gradients[0].data) : x;
  auto result = static_cast<float *>((backward ? call->input_gradients : call->outputs)[0].data);
  int64_t size = flp_size(call->inputs);
  if (!cuda) {
    for (int64_t i = 0; i < size; i++) result[i] = gate<backward>(x[i], passed[i]);
    return FLP_OK;
  }
  if (size == 0) return FLP_OK;
  auto stream = static_cast<cudaStream_t>(call->stream);
  gate_all<backward><<<(size + 255) / 256, 256, 0, stream>>>(x, passed, result, size);
  cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? FLP_OK : flp_fail(call, "%s", cudaGetErrorString(status));
}

}  // namespace

FLP_LIBRARY(library) {
  flp_operator relu = {};
  relu.name = "MyDeviceRelu";
  relu.num_inputs = relu.num_outputs = 1;
  relu.baseline = "Relu";
  relu.cpu = {run<false, false>, run<true, false>};
  relu.cuda = {run<false, true>, run<true, true>};
  library->add_operator(&relu);
  return FLP_OK;
}
