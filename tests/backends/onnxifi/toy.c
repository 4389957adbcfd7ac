/* A small ONNXIFI library that really computes, and insists on the protocol as Glow does.
 *
 * Id 0 takes NetDefs and id 1 takes ONNX; load_node lists the operators. Tensors are bound by position. Sums are
 * in order; with glow_global_fp16, inputs and results are rounded to float16. Runs happen on a thread.
 *
 * As Glow does, it:
 * - takes float32 graphs only, and float16 just for the weights of FbFCPacked, which must have them;
 * - rejects every ONNX model with inputs when asked, but compiles it, and passes an empty tensor but cannot compile it;
 * - gives no statistics for LayerNorm, whose epsilon is 1e-3, and rounds MatMul's products but not FC's;
 * - folds constants in float32, and makes an FC of a MatMul and the Add of one row;
 * - aborts while loading what `is_fatal` lists, and while compiling Neg, Ceil or ConvTranspose for fp16;
 * - ignores the third input of Max and Min, and gives garbage for a float16 embedding table.
 *
 * Four more operators misbehave: Sin fails to run, Cos never finishes, Exp fails to compile, and Log aborts there.
 *
 * -DPLAIN has no extensions, -DNO_BATCH_SIZE lacks one, -DONNX_ONLY has id 1 alone, and -DGFLAGS takes flags
 * as gflags does, not through onnxSetOption. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, FALLBACK, BAD_POINTER = 0x103, BAD_MODEL = 0x105, BAD_SHAPE = 0x10B, BAD_TAG = 0x201, NO_OPERATOR = 0x203,
       NO_PROPERTY = 0x209, NO_NAME = 0x301, INTERNAL = 0x406, PENDING = 0x16BD, SIGNALLED = 0x3395 };
enum { FLOAT32 = 1, UINT8 = 2, INT32 = 6, INT64 = 7, FLOAT16 = 10, MOST = 32 };

typedef struct {
  int32_t tag; const char *name; uint64_t type, memory; uint32_t rank; const uint64_t *shape;
  uint32_t axis; uint64_t quantized; float *scales; int32_t *biases; uint8_t offline; void *buffer;
} descriptor;
typedef struct { atomic_int signalled; int status; } event;
typedef struct { int32_t tag; uint64_t type; event *event; } fence;
_Static_assert(sizeof(descriptor) == 96 && offsetof(descriptor, buffer) == 88 && sizeof(fence) == 24, "foxi");

typedef struct { const uint8_t *at, *end; } span;
typedef struct { span name; int rank, type, is_weight, is_wide, uses; int64_t shape[8]; float *data, scale; int zero; } tensor;
typedef struct { span message, type; int count; tensor *inputs[3], *output; } node;
typedef struct {
  int onnx, num_tensors, num_nodes, num_inputs, num_outputs, num_weights;
  tensor tensors[MOST], *inputs[MOST], *outputs[MOST];
  node nodes[MOST];
  descriptor weights[MOST], in[MOST], out[MOST];
  event *before, *after;
  uint8_t *payload;
} graph;

atomic_int live_handles;
int half, compilations, last_timeout, last_sequence_length;

static void *acquire(size_t size) { live_handles++; return calloc(1, size); }
static int release(void *handle) { live_handles--; free(handle); return OK; }

/* ---- Protobuf ---- */

static uint64_t varint(span *from) {
  uint64_t value = 0;
  for (int shift = 0; from->at < from->end; shift += 7) {
    value |= (uint64_t)(*from->at & 127) << shift;
    if (*from->at++ < 128) break;
  }
  return value;
}

/* The bytes of a field's nth occurrence; `at` is NULL if there is none. */
static span field(span message, uint64_t number, int nth) {
  while (message.at && message.at < message.end) {
    uint64_t key = varint(&message), size = key % 8 == 2 ? varint(&message) : key % 8 == 1 ? 8 : 4;
    span found = {message.at, NULL};
    if (key % 8 == 0) varint(&message);
    else if (size > (uint64_t)(message.end - message.at)) break;
    else message.at += size;
    found.end = message.at;
    if (key / 8 == number && nth-- == 0) return found;
  }
  return (span){0};
}

#define EACH(item, message, number) \
  for (size_t nth_ = 0; field(message, number, nth_).at; nth_++) \
    for (span item = field(message, number, nth_), *once_ = &item; once_; once_ = NULL)

static int64_t integer(span message, int number) { span found = field(message, number, 0); return varint(&found); }
static span text(const char *string) { return (span){(void *)string, (void *)(string + strlen(string))}; }
static int same(span a, span b) { return a.at && a.end - a.at == b.end - b.at && !memcmp(a.at, b.at, a.end - a.at); }

/* Whether its type is one of these words. */
static int is(const node *each, const char *types) {
  for (size_t size; (size = strcspn(types, " ")); types += size + !!types[size])
    if (same(each->type, (span){(void *)types, (void *)(types + size)})) return 1;
  return 0;
}

static span argument(span message, int number, const char *name) {
  EACH(each, message, number) if (same(field(each, 1, 0), text(name))) return each;
  return (span){0};
}

/* ---- Loading ---- */

static tensor *find(graph *g, span name) {
  for (int i = 0; i < g->num_tensors; i++) if (same(g->tensors[i].name, name)) return &g->tensors[i];
  return NULL;
}

static tensor *declare(graph *g, span name) {
  g->tensors[g->num_tensors].name = name;
  return &g->tensors[g->num_tensors++];
}

static int64_t size_of(const tensor *t) {
  int64_t size = 1;
  for (int axis = 0; axis < t->rank; axis++) size *= t->shape[axis];
  return size;
}

static int declare_netdef_inputs(graph *g, span net) {
  EACH(each, argument(net, 6, "input_shape_info"), 11) {
    tensor *t = declare(g, field(each, 7, 0));
    EACH(size, each, 1) t->shape[t->rank++] = varint(&size);
    t->type = (int[16]){[1] = FLOAT32, [2] = INT32, [10] = INT64, [12] = FLOAT16}[integer(each, 2) % 16];
  }
  EACH(each, argument(net, 6, "input_qshape_info"), 12) {
    tensor *t = declare(g, field(each, 7, 0));
    double scale, zero;
    EACH(size, each, 1) t->shape[t->rank++] = varint(&size);
    if (integer(each, 11) != 1 || !field(each, 5, 0).at) return BAD_MODEL;
    memcpy(&scale, field(each, 9, 0).at, 8), memcpy(&zero, field(each, 10, 0).at, 8);
    t->type = UINT8, t->scale = scale, t->zero = zero - 128;
  }
  EACH(name, argument(net, 6, "initializers"), 7) find(g, name)->is_weight = 1;
  EACH(name, net, 7) if (!(g->inputs[g->num_inputs++] = find(g, name))) return BAD_MODEL;
  return OK;
}

static int declare_onnx_inputs(graph *g, span body) {
  EACH(each, body, 11) {
    tensor *t = g->inputs[g->num_inputs++] = declare(g, field(each, 1, 0));
    span type = field(field(each, 2, 0), 1, 0);
    EACH(size, field(type, 2, 0), 1) t->shape[t->rank++] = integer(size, 1);
    t->type = integer(type, 1) == FLOAT32 || integer(type, 1) == FLOAT16 ? integer(type, 1) : 0;
  }
  return OK;
}

static void die(const node *n, const char *why) {
  span name = field(n->message, 2, 0);
  fprintf(stderr, "F0102 03:04:05.%06d %d toy.c:1] Check failed: %s\nFor the node '%.*s', of %ld elements\n"
          "*** Check failure stack trace: ***\n", getpid(), getpid(), why, (int)(name.end - name.at), name.at, size_of(n->inputs[0]));
  abort();
}

static const char *is_fatal(const node *n) {
  const tensor *a = n->inputs[0], *b = n->inputs[1];
  if (is(n, "Add Sub Mul Div") && a->rank == b->rank && memcmp(a->shape, b->shape, sizeof a->shape)) return "equal ranks";
  if (is(n, "Conv MaxPool AveragePool") && a->rank != 4) return "two spatial axes";
  if (is(n, "ReduceSum ReduceMean ReduceMax ReduceMin") && field(argument(n->message, 5, "axes"), 6, 1).at) return "one axis";
  if (is(n, "Sign Mean") && !a->rank) return "no scalars";
  return is(n, "Pow Max Min") && n->count == 1 ? "two inputs" : NULL;
}

static int load_node(graph *g, span message) {
  node *n = &g->nodes[g->num_nodes++];
  n->message = message, n->type = field(message, 4, 0);
  EACH(name, message, 1) {
    if (n->count == 3 || !(n->inputs[n->count] = find(g, name)) || !n->inputs[n->count++]->type) return NO_OPERATOR;
  }
  if (!n->count) return NO_OPERATOR;
  if (is_fatal(n)) die(n, is_fatal(n));
  tensor *a = n->inputs[0], *b = n->inputs[1], *y = n->output = declare(g, field(message, 2, 0));
  y->rank = a->rank, y->type = FLOAT32, memcpy(y->shape, a->shape, sizeof y->shape);
  if (is(n, "SparseLengthsSum")) return y->shape[0] = n->inputs[2]->shape[0], OK;
  if (is(n, "Int8Dequantize") && !g->onnx) return OK;
  for (int i = 0; i < n->count; i++) if (n->inputs[i]->type != (is(n, "FbFCPacked") && i == 1 ? FLOAT16 : FLOAT32)) return NO_OPERATOR;
  if (is(n, "Add Mul Max Min"))  /* the second operand may lack leading axes */
    return a->rank >= b->rank && !memcmp(a->shape + a->rank - b->rank, b->shape, b->rank * 8) ? OK : NO_OPERATOR;
  if (is(n, "MatMul FC FCTransposed FbFCPacked")) {
    y->shape[1] = b->shape[is(n, "MatMul FCTransposed")];
    return a->rank == 2 && b->rank == 2 && !argument(message, 5, "trans_a").at ? OK : NO_OPERATOR;
  }
  if (is(n, "Transpose")) return y->shape[0] = a->shape[1], y->shape[1] = a->shape[0], a->rank == 2 ? OK : NO_OPERATOR;
  if (is(n, "Reshape") && !g->onnx) {
    y->rank = 0, memset(y->shape, 0, sizeof y->shape);
    EACH(size, argument(message, 5, "shape"), 6) y->shape[y->rank++] = varint(&size);
    return size_of(y) == size_of(a) ? OK : NO_OPERATOR;
  }
  if (is(n, "LayerNorm")) return a->rank == 2 && n->count == 1 && !argument(message, 5, "epsilon").at ? OK : NO_OPERATOR;
  if (is(n, "Int8Quantize") && !g->onnx) {
    memcpy(&y->scale, field(argument(message, 5, "Y_scale"), 2, 0).at, 4);
    return y->zero = integer(argument(message, 5, "Y_zero_point"), 3) - 128, y->type = UINT8, OK;
  }
  return is(n, "Relu Neg Negative Ceil Sin Cos Exp Log") || (half && is(n, "ConvTranspose")) ? OK : NO_OPERATOR;
}

static int load(graph *g, int onnx, span payload) {
  span body = onnx ? field(payload, 7, 0) : payload;
  if (onnx ? !field(payload, 8, 0).at : !argument(body, 6, "input_shape_info").at) return BAD_MODEL;
  int status = (g->onnx = onnx) ? declare_onnx_inputs(g, body) : declare_netdef_inputs(g, body);
  EACH(each, body, onnx ? 1 : 2) if (!status) status = g->num_tensors < MOST ? load_node(g, each) : NO_OPERATOR;
  EACH(each, body, onnx ? 12 : 8) {
    if (!status && !(g->outputs[g->num_outputs++] = find(g, onnx ? field(each, 1, 0) : each))) status = BAD_MODEL;
  }
  return status;
}

/* ---- Running ---- */

static float rounded(const tensor *t, float value) { return half && t->type == FLOAT32 ? (_Float16)value : value; }

/* An operand, as a node reads it. */
static float at(const node *n, const tensor *t, int64_t i) {
  return n->output->is_weight || t->is_wide ? t->data[i] : rounded(t, t->data[i]);
}

static int matches(const descriptor *given, const tensor *t) {
  return given->tag == 0x43DFBF69 && !given->memory && !given->offline && given->type == t->type && given->rank == t->rank &&
         !memcmp(given->shape, t->shape, t->rank * 8) && given->quantized == (t->type == UINT8) && (!given->quantized || given->axis == 1);
}

static void read_tensor(const descriptor *from, tensor *t) {
  for (int64_t i = 0; i < size_of(t); i++)
    t->data[i] = t->type == UINT8 ? ((uint8_t *)from->buffer)[i] - 128
                 : t->type == INT32 ? ((int32_t *)from->buffer)[i]
                 : t->type == INT64 ? ((int64_t *)from->buffer)[i]
                 : t->type == FLOAT16 ? (float)((_Float16 *)from->buffer)[i] : ((float *)from->buffer)[i];
}

static void write_tensor(const tensor *t, descriptor *to) {
  for (int64_t i = 0; i < size_of(t); i++) {
    if (t->type == UINT8) ((int8_t *)to->buffer)[i] = t->data[i];
    else ((float *)to->buffer)[i] = rounded(t, t->data[i]);
  }
  if (to->quantized) *to->scales = t->scale, *to->biases = t->zero;
}

static float normalised(const tensor *x, int64_t i) {
  float n = x->shape[1], sum = 0, squares = 0, *row = x->data + i - i % x->shape[1];
  for (int k = 0; k < n; k++) sum += row[k], squares += row[k] * row[k];
  return (x->data[i] - sum / n) / sqrtf(squares / n - sum * sum / n / n + 1e-3f);
}

static float bag(const node *n, int64_t i) {
  const tensor *table = n->inputs[0];
  int64_t width = size_of(table) / table->shape[0];
  float *index = n->inputs[1]->data, *lengths = n->inputs[2]->data, sum = 0;
  for (int k = 0; k < i / width; k++) index += (int)lengths[k];
  for (int k = 0; k < lengths[i / width]; k++) sum = rounded(n->output, sum + at(n, table, (int)index[k] * width + i % width));
  return table->type == FLOAT16 ? 1 / sum : sum;
}

static float element(const node *n, int64_t i) {
  const tensor *a = n->inputs[0], *b = n->inputs[1], *y = n->output;
  if (is(n, "SparseLengthsSum")) return bag(n, i);
  if (is(n, "MatMul FC FCTransposed FbFCPacked")) {
    int64_t depth = a->shape[1], columns = y->shape[1], row = i / columns, column = i % columns;
    int has_bias = n->count == 3, by_rows = is(n, "FC FbFCPacked");
    float sum = 0;
    for (int64_t k = 0; k < depth; k++) {
      float product = at(n, a, row * depth + k) * at(n, b, by_rows ? column * depth + k : k * columns + column);
      sum += has_bias || y->is_wide || y->is_weight ? product : rounded(y, product);
    }
    return has_bias ? sum + at(n, n->inputs[2], column) : sum;
  }
  float x = at(n, a, i), other = b ? at(n, b, i % size_of(b)) : 0;
  if (is(n, "Relu")) return x < 0 ? 0 : x;
  if (is(n, "Add Mul")) return is(n, "Add") ? x + other : x * other;
  if (is(n, "Max Min")) return is(n, "Max") ? fmaxf(x, other) : fminf(x, other);
  if (is(n, "Neg Negative Ceil")) return is(n, "Ceil") ? ceilf(x) : -x;
  if (is(n, "Transpose")) return a->data[i % y->shape[1] * y->shape[0] + i / y->shape[1]];
  if (is(n, "LayerNorm")) return normalised(a, i);
  if (is(n, "Int8Quantize")) return fminf(fmaxf(rintf(x / y->scale + y->zero), -128), 127);
  return is(n, "Int8Dequantize") ? a->scale * (x - a->zero) : x;
}

int onnxWaitEvent(event *e) {
  while (!e->signalled) usleep(50);
  return e->status;
}

static void *work(void *given) {
  graph *g = given;
  event *done = g->after;
  if (g->before) onnxWaitEvent(g->before);
  for (int i = 0; i < g->num_weights; i++) read_tensor(&g->weights[i], find(g, text(g->weights[i].name)));
  for (int i = 0; i < g->num_inputs; i++) read_tensor(&g->in[i], g->inputs[i]);
  for (node *n = g->nodes; n < g->nodes + g->num_nodes; n++) {
    if (is(n, "Cos")) return NULL;
    if (is(n, "Sin")) done->status = INTERNAL;
    else for (int64_t i = 0; i < size_of(n->output); i++) n->output->data[i] = element(n, i);
  }
  for (int i = 0; i < g->num_outputs; i++) write_tensor(g->outputs[i], &g->out[i]);
  done->signalled = 1;
  return NULL;
}

static int bind(graph *g, uint32_t inputs, const descriptor *in, uint32_t outputs, const descriptor *out) {
  if (inputs != g->num_inputs || outputs != g->num_outputs) return NO_NAME;
  for (int i = 0; i < inputs; i++) if (g->in[i] = in[i], !matches(&in[i], g->inputs[i])) return BAD_SHAPE;
  for (int i = 0; i < outputs; i++) if (g->out[i] = out[i], !matches(&out[i], g->outputs[i])) return BAD_SHAPE;
  return OK;
}

static int start(graph *g, event *before, fence *after) {
  pthread_t thread;
  if (after->tag != 0x23E08AAB || after->type) return BAD_TAG;
  g->before = before, g->after = after->event = acquire(sizeof(event));
  return pthread_create(&thread, NULL, work, g) || pthread_detach(thread) ? INTERNAL : OK;
}

/* ---- The interface ---- */

int onnxGetBackendIDs(int **ids, size_t *count) {
#ifdef ONNX_ONLY
  const int first = 1;
#else
  const int first = 0;
#endif
  size_t room = *count;
  *count = 2 - first;
  if (!ids || room < *count) return FALLBACK;
  for (int i = first; i < 2; i++) *(*ids++ = acquire(sizeof(int))) = i;
  return OK;
}

int onnxGetBackendInfo(int *id, int32_t what, char *buffer, size_t *size) {
  if (!buffer) return BAD_POINTER;
  if (what != 1 && what != 5) return NO_PROPERTY;
  return *size = snprintf(buffer, *size, "%s", what == 1 ? "Toy" : *id ? "Toy Onnx" : "Toy Caffe2") + 1, OK;
}

int onnxGetBackendCompatibility(int *id, size_t size, const uint8_t *model) {
  span payload = {model, model + size};
  if (!*id && !argument(payload, 6, "output_shape_info").at) return BAD_MODEL;
  return *id && field(field(payload, 7, 0), 11, 0).at ? NO_OPERATOR : load(&(graph){0}, *id, payload);
}

int onnxInitBackend(int *id, const uint64_t *properties, int **backend) {
  return properties && *properties ? NO_PROPERTY : (*(*backend = acquire(sizeof(int))) = *id, OK);
}

int onnxReleaseGraph(graph *g) {
  for (int i = 0; i < g->num_tensors; i++) free(g->tensors[i].data);
  return free(g->payload), release(g);
}

static void rewrite(graph *g) {
  for (int i = 0; i < g->num_outputs; i++) g->outputs[i]->uses++;
  for (node *n = g->nodes; n < g->nodes + g->num_nodes; n++) {
    n->output->is_weight = 1;
    for (int i = 0; i < n->count; i++) n->inputs[i]->uses++, n->output->is_weight &= n->inputs[i]->is_weight;
  }
  for (node *n = g->nodes; n < g->nodes + g->num_nodes; n++)
    for (node *add = n; add < g->nodes + g->num_nodes; add++)
      if (is(n, "MatMul") && is(add, "Add") && add->inputs[0] == n->output && n->output->uses == 1 && !n->output->is_weight)
        n->output->is_wide = n->output->shape[0] == 1 || (add->inputs[1]->is_weight && add->inputs[1]->rank < 2);
}

/* As in Glow, the weights' memory is borrowed until the graph is released. */
int onnxInitGraph(int *backend, const uint64_t *properties, size_t size, const void *model, uint32_t count,
                  const descriptor *weights, graph **made, uint32_t sequence_length, void *reader) {
  graph *g = acquire(sizeof(graph));
  g->payload = memcpy(malloc(size), model, size), last_sequence_length = sequence_length, compilations++;
  int status = reader ? BAD_POINTER : load(g, *backend, (span){g->payload, g->payload + size}) ? BAD_MODEL : OK, fed = 0;
  for (int i = 0; i < g->num_tensors; i++) if (!size_of(&g->tensors[i])) status = INTERNAL;
  for (int i = 0; i < count && !status; i++) {
    tensor *t = find(g, text(weights[i].name));
    if (!t || !matches(&weights[i], t)) status = BAD_SHAPE;
    else t->is_weight = 1, g->weights[g->num_weights++] = weights[i];
  }
  for (int i = 0; i < g->num_nodes; i++) {
    if (is(&g->nodes[i], "Log")) fputs("toy: cannot lower Log\n", stderr), abort();
    if (half && !status && is(&g->nodes[i], "Neg Negative Ceil ConvTranspose")) die(&g->nodes[i], "no fp16 kernel");
    if (is(&g->nodes[i], "Exp")) status = BAD_MODEL;
  }
  if (status) return onnxReleaseGraph(g), status;
  for (int i = 0; i < g->num_inputs; i++) if (!g->inputs[i]->is_weight) g->inputs[fed++] = g->inputs[i];
  for (int i = 0; i < g->num_tensors; i++) g->tensors[i].data = calloc(size_of(&g->tensors[i]) + 1, 4);
  return rewrite(g), g->num_inputs = fed, *made = g, OK;
}

int onnxReleaseBackendID(void *id) { return release(id); }
int onnxReleaseBackend(void *backend) { return release(backend); }
int onnxInitEvent(void *backend, event **made) { return *made = acquire(sizeof(event)), OK; }
int onnxSignalEvent(event *e) { e->signalled = 1; return OK; }
int onnxGetEventState(event *e, int32_t *state) { return *state = e->signalled ? SIGNALLED : PENDING, OK; }
int onnxReleaseEvent(event *e) { return release(e); }

static int set_option(const char *name, const char *value) {
  if (!strcmp(name, "glow_global_fused_scale_offset_fp16")) return OK;
  return strcmp(name, "glow_global_fp16") ? NO_NAME : (half = atoi(value), OK);
}

#ifdef GFLAGS
typedef struct { char *data; size_t size; char inside[16]; } cpp_string;
cpp_string _ZN6google20SetCommandLineOptionB5cxx11EPKcS1_(const char *name, const char *value) {
  return (cpp_string){"set", set_option(name, value) ? 0 : 3};
}
#endif

#ifdef PLAIN
int onnxSetGraphIO(graph *g, uint32_t inputs, const descriptor *in, uint32_t outputs, const descriptor *out) {
  return bind(g, inputs, in, outputs, out);
}

int onnxRunGraph(graph *g, const fence *before, fence *after) {
  return before->tag != 0x23E08AAB || before->event->signalled ? BAD_TAG : start(g, before->event, after);
}

int onnxGetExtensionFunctionAddress(void *id, const char *name, void **function) { return (void)set_option, NO_NAME; }
#else
int onnxSetGraphIO(void) { return INTERNAL; }
int onnxRunGraph(void) { return INTERNAL; }

static int set_and_run(graph *g, uint32_t inputs, const descriptor *in, uint32_t outputs, const descriptor *out,
                       fence *after, void *traces) {
  int status = bind(g, inputs, in, outputs, out);
  return status ? status : start(g, NULL, after);
}

static int wait_for(event *e, uint32_t timeout, int32_t *state, int32_t *status, char *message, size_t *length) {
  last_timeout = timeout;
  for (uint32_t waited = 0; !e->signalled && (!timeout || waited < timeout * 20); waited++) usleep(50);
  *status = e->status, *length = e->status ? snprintf(message, *length, "the toy has no sine") : 0;
  return onnxGetEventState(e, state);
}

static int batch_size(int64_t *size) { return *size = 1, OK; }

int onnxGetExtensionFunctionAddress(void *id, const char *name, void **function) {
  *function = !strcmp(name, "onnxSetIOAndRunGraphFunction") ? (void *)set_and_run
              : !strcmp(name, "onnxWaitEventForFunction")   ? (void *)wait_for
              : !strcmp(name, "onnxSetOptionFunction")      ? (void *)set_option
              : !strcmp(name, "onnxGetCurrentBatchSizeFunction") ? (void *)batch_size : NULL;
#ifdef NO_BATCH_SIZE
  if (*function == batch_size) *function = NULL;
#endif
  return *function ? OK : NO_NAME;
}
#endif
