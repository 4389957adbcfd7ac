// An MXNet extension library with two operators: a right tanh, and one that is a little off.
#include <cmath>

#include "mxnet/lib_api.h"

using namespace mxnet::ext;
using Attributes = std::unordered_map<std::string, std::string>;
using Shapes = std::vector<std::vector<unsigned int>>;
using Tensors = std::vector<MXTensor>;

static float exact_tanh(float x) { return std::tanh(static_cast<double>(x)); }

static float pade_tanh(float x) {
    return std::fabs(x) > 3 ? std::copysign(1.0f, x) : x * (27 + x * x) / (27 + 9 * x * x);
}

template <float (*function)(float)>
static MXReturnValue forward(const Attributes&, Tensors* inputs, Tensors* outputs, const OpResource&) {
    const float* x = inputs->at(0).data<float>();
    float* y = outputs->at(0).data<float>();
    for (int64_t i = 0; i < inputs->at(0).size(); i++) y[i] = function(x[i]);
    return MX_SUCCESS;
}

// The inputs are the output's gradient, the forward input and the forward output.
static MXReturnValue backward(const Attributes&, Tensors* inputs, Tensors* outputs, const OpResource&) {
    const float *dy = inputs->at(0).data<float>(), *y = inputs->at(2).data<float>();
    float* dx = outputs->at(0).data<float>();
    for (int64_t i = 0; i < inputs->at(0).size(); i++) dx[i] = dy[i] * (1 - y[i] * y[i]);
    return MX_SUCCESS;
}

static MXReturnValue count(const Attributes&, int* inputs, int* outputs) {
    *inputs = *outputs = 1;
    return MX_SUCCESS;
}

static MXReturnValue infer_type(const Attributes&, std::vector<int>* inputs, std::vector<int>* outputs) {
    outputs->at(0) = inputs->at(0);
    return inputs->at(0) == kFloat32 ? MX_SUCCESS : MX_FAIL;
}

static MXReturnValue infer_shape(const Attributes&, Shapes* inputs, Shapes* outputs) {
    outputs->at(0) = inputs->at(0);
    return MX_SUCCESS;
}

REGISTER_OP(my_tanh)
    .setParseAttrs(count)
    .setInferType(infer_type)
    .setInferShape(infer_shape)
    .setForward(forward<exact_tanh>, "cpu")
    .setBackward(backward, "cpu");

REGISTER_OP(fast_tanh)
    .setParseAttrs(count)
    .setInferType(infer_type)
    .setInferShape(infer_shape)
    .setForward(forward<pade_tanh>, "cpu");

MXReturnValue initialize(int version) { return version >= 10900 ? MX_SUCCESS : MX_FAIL; }
