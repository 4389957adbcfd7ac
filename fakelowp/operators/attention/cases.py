"""Cases of Attention."""

from fakelowp.strategies.sketch import Drawn, Sketch, cases


@cases("Attention")
def _attention(s: Sketch) -> Drawn:
    batch, heads = s.size("batch", most=2), s.size("key heads", most=2)
    query_heads = heads * s.pick("queries per key head", (1, 1, 2))
    keys, width = s.size("keys", most=130, main=True), s.size("head size", most=65)
    queries, value_width = s.size("queries", most=17), s.size("value size", most=17)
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
        size = (queries, past + keys)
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
