/* The interface between fakelowp and a shared library of custom operators and subgraph backends.
 *
 * C99 or C++, with nothing to link. Pointers that fakelowp passes are valid for that call only, and it
 * copies whatever is registered. No C++ exception may leave a function that it calls.
 */
#ifndef FAKELOWP_H
#define FAKELOWP_H

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define FLP_VERSION 1
#define FLP_MAX_RANK 32
#define FLP_ANY (-1)

/* ---- Results: every function returns FLP_OK, flp_fail(...) or flp_decline(...) ---- */

enum { FLP_OK = 0, FLP_FAILED = 1, FLP_DECLINED = 2 };

/* Both take the function's argument, then a message as printf does. To fail is a finding. To decline says
 * that this case is not one for the library. */
#define flp_fail(on, ...) (snprintf((on)->message, sizeof(on)->message, __VA_ARGS__), FLP_FAILED)
#define flp_decline(on, ...) (snprintf((on)->message, sizeof(on)->message, __VA_ARGS__), FLP_DECLINED)

/* ---- Tensors: DLPack's DLTensor, and that very type if dlpack.h was included first ---- */

enum { FLP_CPU = 1, FLP_CUDA = 2 };
enum { FLP_INT = 0, FLP_UINT = 1, FLP_FLOAT = 2, FLP_BFLOAT = 4, FLP_BOOL = 6 };

#ifdef DLPACK_DLPACK_H_
typedef DLTensor flp_tensor;
#else
typedef struct {
  void *data; /* dense and row-major; NULL where only the type is known */
  struct { int32_t device_type, device_id; } device;
  int32_t ndim; /* -1 if the rank is unknown, or the input is omitted */
  struct { uint8_t code, bits; uint16_t lanes; } dtype; /* 0 bits if unknown */
  int64_t *shape; /* -1 for an unknown size */
  int64_t *strides;
  uint64_t byte_offset; /* always 0 */
} flp_tensor;
#endif

/* The number of elements, or -1 if it is unknown. */
static inline int64_t flp_size(const flp_tensor *tensor) {
  int64_t size = tensor->ndim < 0 ? -1 : 1;
  for (int32_t axis = 0; axis < tensor->ndim; axis++) {
    if (tensor->shape[axis] < 0) return -1;
    size *= tensor->shape[axis];
  }
  return size;
}

static inline int flp_is(const flp_tensor *tensor, int code, int bits) {
  return tensor->dtype.code == code && tensor->dtype.bits == bits;
}

/* ---- Attributes and options: arrays that end with a NULL name ---- */

typedef struct {
  const char *name;
  const char *text;      /* the value as text; a list has commas between its items */
  const double *numbers; /* the value as numbers, if it is any; true is 1 and false is 0 */
  int64_t count;
} flp_attribute;

static inline const flp_attribute *flp_find(const flp_attribute *list, const char *name) {
  for (; list->name; list++)
    if (strcmp(list->name, name) == 0) return list;
  return NULL;
}

static inline double flp_number(const flp_attribute *list, const char *name, double otherwise) {
  const flp_attribute *found = flp_find(list, name);
  return found && found->count ? found->numbers[0] : otherwise;
}

static inline const char *flp_text(const flp_attribute *list, const char *name, const char *otherwise) {
  const flp_attribute *found = flp_find(list, name);
  return found ? found->text : otherwise;
}

/* ---- Custom operators ---- */

typedef struct {
  const flp_attribute *attributes;
  int32_t num_inputs, num_outputs;
  const flp_tensor *inputs;
  flp_tensor *outputs;                /* allocated by fakelowp; backward sees forward's results */
  const flp_tensor *output_gradients; /* backward only: one for each output */
  flp_tensor *input_gradients;        /* backward only: one to fill for each input */
  void *state;                        /* what create stored here */
  void *stream;                       /* the cudaStream_t to launch on */
  uint64_t random;                    /* seeded afresh for each forward, and alike for its backward */
  char message[512];
} flp_call;

/* 64 random bits (SplitMix64). */
static inline uint64_t flp_random(flp_call *call) {
  uint64_t bits = call->random += 0x9e3779b97f4a7c15u;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9u;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebu;
  return bits ^ (bits >> 31);
}

/* Uniform in [0, 1). */
static inline double flp_uniform(flp_call *call) {
  return (double)(flp_random(call) >> 11) / 9007199254740992.0;
}

/* One device's implementation. Only forward is required. */
typedef struct {
  int (*forward)(flp_call *call);
  int (*backward)(flp_call *call);
  int (*create)(flp_call *call); /* sees the attributes, and sets call->state */
  void (*destroy)(void *state);
} flp_kernel;

typedef struct {
  const char *name;
  int32_t num_inputs; /* or FLP_ANY */
  int32_t num_outputs;
  const char *dtypes;     /* the float types that it takes: "float32,float16". NULL: float32 */
  const char *attributes; /* the names that it takes: "alpha,beta". NULL: none */
  const char *baseline;   /* the ONNX operator that it should equal: "LeakyRelu,alpha=0.5". Optional */
  /* Sets each output's dtype, ndim and shape, which arrive as the first input's. Inputs have no data.
   * Optional. */
  int (*infer)(flp_call *call);
  flp_kernel cpu, cuda;
} flp_operator;

/* ---- Subgraph backends ---- */

typedef struct {
  const char *op, *name;
  const flp_attribute *attributes;
  int32_t num_inputs, num_outputs;
  flp_tensor *const *inputs, *const *outputs; /* one tensor has one address; NULL if omitted */
} flp_node;

typedef struct {
  const flp_attribute *options;
  int32_t num_nodes, num_inputs, num_outputs;
  const flp_node *nodes; /* in running order */
  flp_tensor *const *inputs, *const *outputs;
  void *state;
  char message[512];
} flp_graph;

/* Until run, only constants have data, and types may be unknown. Only takes and run are required. */
typedef struct {
  const char *name;
  const char *options;             /* the names that it takes: "reject,tile". NULL: none */
  int (*takes)(flp_graph *graph);  /* sees one node; declines it or takes it */
  int (*review)(flp_graph *graph); /* sees a proposed subgraph; declines it or accepts it */
  int (*create)(flp_graph *graph); /* sees an accepted subgraph, and sets graph->state */
  int (*run)(flp_graph *graph);    /* every tensor has memory, intermediates too; fills the outputs */
  void (*destroy)(void *state);
} flp_backend;

/* ---- The entry point: FLP_LIBRARY(library) { library->add_operator(&mine); return FLP_OK; } ---- */

typedef struct {
  void (*add_operator)(const flp_operator *definition);
  void (*add_backend)(const flp_backend *definition);
  char message[512];
} flp_library;

#ifdef __cplusplus
#define FLP_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define FLP_EXPORT __attribute__((visibility("default")))
#endif

#define FLP_LIBRARY(library)                                        \
  FLP_EXPORT int32_t fakelowp_version(void) { return FLP_VERSION; } \
  FLP_EXPORT int fakelowp_register(flp_library *library)

#endif
