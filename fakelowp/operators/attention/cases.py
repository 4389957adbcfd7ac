"""Cases of Attention."""

from fakelowp.strategies.sketch import Drawn, Sketch, cases


def _real_sizes(s: Sketch) -> tuple[int, ...]:
    width = s.real_size("head size", (32, 64, 64, 64, 80, 96, 128, 128, 256), 256)
    keys = s.real_size("keys", (197, 256, 257, 512, 577, 1024, 1025, 1500, 2048, 4096), width)
    share = s.real_size("queries per key head", (1, 1, 1, 2, 4, 8), keys * width // 8)
    queries = s.real_size("queries", (1, 32, 64, 128, 129, keys, keys), keys * share * width // 256)
    each = keys * width * max(share * queries // 256, 1)
    heads = s.real_size("key heads", (1, 2, 4, 8, 12), each)
    return s.real_size("batch", (1, 1, 2), each * heads), heads, heads * share, keys, width, queries, width


def _small_sizes(s: Sketch) -> tuple[int, ...]:
    batch, heads = s.size("batch", most=2), s.size("key heads", most=2)
    query_heads = heads * s.pick("queries per key head", (1, 1, 1, 2, 2, 4))
    keys, width = s.size("keys", most=130, main=True), s.size("head size", most=65)
    return batch, heads, query_heads, keys, width, s.size("queries", most=17), s.size("value size", most=17)


@cases("Attention")
def _attention(s: Sketch) -> Drawn:
    sizes = _real_sizes if s.room else _small_sizes
    batch, heads, query_heads, keys, width, queries, value_width = sizes(s)
    flat = s.rarely("heads are flattened", 3)

    def shape(heads: int, length: int, width: int) -> tuple[int, ...]:
        return (batch, length, heads * width) if flat else (batch, heads, length, width)

    inputs: list[Drawn | None] = [
        s.data("q", shape(query_heads, queries, width)),
        s.parameter("k", shape(heads, keys, width)),
        s.parameter("v", shape(heads, keys, value_width)),
        None,
    ]
    past = s.size("past", most=9) if s.rarely("has a past", 6) else 0
    if mask := s.pick("mask", (None, None, "float", "bool")):
        leading = (
            (queries,),
            (batch, 1, 1),
            (batch, 1, queries),
            (query_heads, queries),
            (batch, query_heads, queries),
        )
        size = (*leading[s.pick("mask axes", (0, 0, 1, 2, 3, 4))], past + keys)
        inputs[3] = s.feed(
            "mask", s.values("mask", size) if mask == "float" else s.integers("keep", size, 4) > 0
        )
    if past:
        inputs.append(s.data("past_key", (batch, heads, past, width)))
        inputs.append(s.data("past_value", (batch, heads, past, value_width)))
    return s.add(
        "Attention",
        inputs,
        shape(query_heads, queries, value_width),
        also=("key", "value") if past else (),
        q_num_heads=query_heads if flat else None,
        kv_num_heads=heads if flat else None,
        **s.attributes(is_causal=(None, None, 1), scale=(None, None, 0.3), softcap=(*[None] * 5, 2.0)),
    )
