"""Cases as a C header, for a bench that reads no files."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from fakelowp.dumps.wording import node_text
from fakelowp.graph import Tensors
from fakelowp.strategies import Case

_START = """/* Written by `fakelowp vectors`. Floats are stored as their bits, in row-major order. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *name, *type;
    int is_constant, rank;
    const int64_t *shape;
    size_t count, item_size;
    const void *data;
} fakelowp_tensor;

typedef struct {
    const char *folder, *op;
    const char *nodes; /* as text, with their attributes */
    int input_count;
    const fakelowp_tensor *inputs; /* in the order that the nodes read them, constants included */
    int output_count;
    const fakelowp_tensor *outputs; /* the expected ones */
} fakelowp_vector;

#if __STDC_HOSTED__
#include <stdio.h>

/* Writes a result where `fakelowp check ROOT` looks for it. Returns 0 on success. */
static inline int fakelowp_save(const char *root, const fakelowp_vector *v, int output, const void *data) {
    const fakelowp_tensor *like = &v->outputs[output];
    size_t size = like->item_size;
    char path[4096];
    snprintf(path, sizeof path, "%s/%s/actual_%d.hex", root, v->folder, output);
    FILE *file = fopen(path, "w");
    if (!file) return 1;
    for (size_t i = 0; i < like->count; i++) {
        unsigned long long bits = size == 1   ? ((const uint8_t *)data)[i]
                                  : size == 2 ? ((const uint16_t *)data)[i]
                                  : size == 4 ? ((const uint32_t *)data)[i]
                                              : ((const uint64_t *)data)[i];
        fprintf(file, "%0*llx\\n", (int)(2 * size), bits);
    }
    return ferror(file) | fclose(file);
}
#endif
"""
_WORDS_IN_A_LINE = 12


def words(array: np.ndarray) -> list[str]:
    """Each element's bits in hexadecimal."""
    bits = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
    return [f"{each:0{2 * array.itemsize}x}" for each in bits.tolist()]


def c_header(cases: Sequence[tuple[str, Case, Tensors]]) -> str:
    lines, rows = [_START], []
    for number, (folder, case, outputs) in enumerate(cases):
        graph, given = case.graph, case.tensors
        inputs = {name: given[name] for node in graph.nodes for name in node.inputs if name in given}
        fields = [*map(json.dumps, (folder, case.operator, "; ".join(map(node_text, graph.nodes))))]
        for role, tensors in (("inputs", inputs), ("outputs", outputs)):
            lines += _table(table := f"fakelowp_{number}_{role}", tensors, graph.constants)
            fields += [str(len(tensors)), table if tensors else "NULL"]
        rows.append(f"    {{{', '.join(fields)}}},")
    end = ["static const fakelowp_vector fakelowp_vectors[] = {", *rows, "};"]
    return "\n".join([*lines, *end, f"enum {{ fakelowp_vector_count = {len(cases)} }};", ""])


def _table(table: str, tensors: Tensors, constants: Mapping[str, np.ndarray]) -> list[str]:
    lines, rows = [], []
    for at, (name, x) in enumerate(tensors.items()):
        # C has no empty array.
        shape, items = ", ".join(map(str, x.shape)) or "0", [f"0x{word}" for word in words(x)] or ["0"]
        data = (", ".join(items[i : i + _WORDS_IN_A_LINE]) for i in range(0, len(items), _WORDS_IN_A_LINE))
        lines.append(f"static const int64_t {table}_{at}_shape[] = {{{shape}}};")
        lines.append(f"static const uint{8 * x.itemsize}_t {table}_{at}[] = {{" + ",\n    ".join(data) + "};")
        sizes = f"{x.ndim}, {table}_{at}_shape, {x.size}, {x.itemsize}"
        rows.append(
            f'    {{{json.dumps(name)}, "{x.dtype}", {int(name in constants)}, {sizes}, {table}_{at}}},'
        )
    return [*lines, f"static const fakelowp_tensor {table}[] = {{", *rows, "};"] if rows else []
