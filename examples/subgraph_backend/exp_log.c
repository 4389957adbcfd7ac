/* A subgraph backend for Exp and Log on float32 tensors of known shape. With reject=true it takes the
 * nodes, and then turns down every subgraph that is made of them. */
#include <math.h>

#include "fakelowp.h"

static int takes(flp_graph *graph) {
  const flp_node *node = &graph->nodes[0];
  if (strcmp(node->op, "Exp") != 0 && strcmp(node->op, "Log") != 0) return FLP_DECLINED;
  const flp_tensor *x = node->inputs[0];
  return flp_is(x, FLP_FLOAT, 32) && flp_size(x) >= 0 ? FLP_OK : FLP_DECLINED;
}

static int review(flp_graph *graph) {
  return flp_number(graph->options, "reject", 0) ? FLP_DECLINED : FLP_OK;
}

static int run(flp_graph *graph) {
  for (const flp_node *node = graph->nodes; node < graph->nodes + graph->num_nodes; node++) {
    double (*function)(double) = strcmp(node->op, "Exp") == 0 ? exp : log;
    const float *x = node->inputs[0]->data;
    float *y = node->outputs[0]->data;
    for (int64_t i = 0, size = flp_size(node->inputs[0]); i < size; i++) y[i] = (float)function(x[i]);
  }
  return FLP_OK;
}

FLP_LIBRARY(library) {
  library->add_backend(
      &(flp_backend){.name = "exp_log", .options = "reject", .takes = takes, .review = review, .run = run});
  return FLP_OK;
}
