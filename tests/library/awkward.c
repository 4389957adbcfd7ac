/* Operators and a backend that use the corners of the interface, or misbehave. */
#include <stdlib.h>

#include "fakelowp.h"

static int64_t ticks, alive;

static int tick(flp_call *call) { return ticks++, FLP_OK; }

static int infer_integers(flp_call *call) {
  flp_tensor *out = call->outputs;
  out->dtype.code = FLP_INT, out->dtype.bits = 64, out->ndim = 1, out->shape[0] = 2;
  return FLP_OK;
}

static int counters(flp_call *call) {
  int64_t *out = call->outputs->data;
  out[0] = ticks, out[1] = alive;
  return FLP_OK;
}

static int create(flp_call *call) { return alive++, FLP_OK; }

static int create_for_graph(flp_graph *graph) {
  graph->state = calloc(1, sizeof(float));
  return alive++, FLP_OK;
}

static void destroy(void *state) { free(state), alive--; }

/* Adds any number of vectors, weighted by an attribute, and negates the sum if mode is "minus". */
static int weigh(flp_call *call) {
  const flp_attribute *weights = flp_find(call->attributes, "weights");
  if (!weights || weights->count != call->num_inputs) return flp_fail(call, "one weight an input, please");
  float *y = call->outputs->data, sign = strcmp(flp_text(call->attributes, "mode", ""), "minus") ? 1 : -1;
  for (int64_t i = 0; i < flp_size(call->outputs); i++) {
    y[i] = 0;
    for (int k = 0; k < call->num_inputs; k++)
      if (call->inputs[k].data) y[i] += sign * weights->numbers[k] * ((float *)call->inputs[k].data)[i];
  }
  return FLP_OK;
}

static int scribble(flp_call *call) { return memset(call->inputs->data, 0, flp_size(call->inputs) * 4), FLP_OK; }

static int overrun(flp_call *call) { return memset(call->outputs->data, 0, flp_size(call->outputs) * 4 + 4), FLP_OK; }

static int crash(flp_call *call) {
  fputs("the kernel's last words\n", stderr);
  abort();
}

/* Stands in for a CUDA kernel: it reports the device type and the stream that it was given. */
static int where(flp_call *call) {
  int64_t *out = call->outputs->data;
  out[0] = call->inputs->device.device_type, out[1] = (int64_t)call->stream;
  return FLP_OK;
}

static int takes_constant_scale(flp_graph *graph) {
  const flp_node *node = graph->nodes;
  return strcmp(node->op, "Mul") == 0 && node->inputs[1]->data ? FLP_OK : FLP_DECLINED;
}

/* Scales by the constant, and adds how often this subgraph has run before. */
static int run_scales(flp_graph *graph) {
  float *runs = graph->state;
  if (flp_find(graph->options, "fail")) return flp_fail(graph, "%s", flp_text(graph->options, "fail", ""));
  for (const flp_node *node = graph->nodes; node < graph->nodes + graph->num_nodes; node++) {
    const float *x = node->inputs[0]->data, *scale = node->inputs[1]->data;
    float *y = node->outputs[0]->data, offset = node->outputs[0] == graph->outputs[0] ? *runs : 0;
    for (int64_t i = 0; i < flp_size(node->inputs[0]); i++) y[i] = x[i] * *scale + offset;
  }
  return ++*runs, FLP_OK;
}

FLP_LIBRARY(library) {
  flp_operator operators[] = {
      {"Tick", 0, 0, .cpu = {tick, NULL, create, destroy}},
      {"Counters", 0, 1, .infer = infer_integers, .cpu = {counters}},
      {"Weigh", FLP_ANY, 1, .attributes = "weights, mode", .cpu = {weigh}},
      {"Scribble", 1, 1, .cpu = {scribble}},
      {"Overrun", 1, 1, .cpu = {overrun}},
      {"Crash", 1, 1, .baseline = "Relu", .cpu = {crash}},
      {"Where2", 1, 1, "float32,bfloat16", .infer = infer_integers, .cpu = {where}, .cuda = {where}},
  };
  for (size_t i = 0; i < sizeof operators / sizeof *operators; i++) library->add_operator(&operators[i]);
  library->add_backend(&(flp_backend){
      "scales", "fail", takes_constant_scale, NULL, create_for_graph, run_scales, destroy});
  return FLP_OK;
}
