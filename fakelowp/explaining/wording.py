"""Changes to a profile, in words."""

from fakelowp.explaining.changes import Change, Changes

_MODES = {
    "nearest_even": "to nearest with ties to even",
    "nearest_away": "to nearest with ties away from zero",
    "toward_zero": "toward zero",
    "odd": "to odd",
    "stochastic": "stochastically",
}
_SUBNORMALS = {
    "keep": "kept",
    "flush": "flushed",
    "flush_unsigned": "flushed to +0",
    "flush_unsigned_and_nan": "flushed to +0 along with NaNs",
}
_SITES = {
    "input": "inputs",
    "constant": "constants",
    "broadcast": "broadcast operands",
    "product": "products",
    "accumulator": "partial sums",
    "block": "block totals",
}
_PHRASES = {
    "format": "the format is {}",
    "accumulator": "sums are kept in {}",
    "steps=narrow": "each step inside an operator is rounded",
    "steps=wide": "steps inside an operator stay in fp32",
    "fma=true": "products are added unrounded",
    "fma=false": "each product is rounded before it is added",
    "block=0": "sums are not cut into blocks",
    "block": "terms are summed in blocks of {}",
    "split=1": "sums are not split",
    "split": "each sum is split into {} parts",
    "lanes=1": "sums have one lane",
    "lanes": "sums run in {} interleaved lanes",
    "lane_fold": "lanes are added up as {}",
    "order": "the order of summation is {}",
    "bias=after_rounding": "the bias is added after the sum is rounded",
    "bias": "the bias is added {}",
    "alignment_bits=0": "no tensor core is used",
    "alignment_bits": "a tensor core aligns terms to {} bits",
    "min_exponent": "the tensor core's smallest exponent is {}",
    "kept_bits": "the tensor core keeps {} mantissa bits",
    "tininess": "a partial sum is flushed if its {} value is subnormal",
    "block_sum": "the matrix unit adds a block by the rule {}",
    "core_products": "the tensor core's products are {}",
    "fidelity": "the fidelity is {}",
    "alignment": "the tensor core aligns products by the rule {}",
    "groups": "the tensor core groups products by the rule {}",
    "join": "a block joins the total by the rule {}",
    "join_bits": "the tensor core aligns the total to {} bits",
    "activations": "the left operand's format is {}",
    "weights": "the right operand's format is {}",
    "scaled_products": "{} products take the scaled formats",
    "scale_rounding": "MX scales are rounded by the rule {}",
    "scale_order=together": "the two scales are multiplied first",
    "scale_order": "the two scales multiply the sum in turn",
    "scale_fma=true": "scaled sums are added unrounded",
    "scale_fma": "each scaled sum is rounded before it is added",
    "promotion=0": "each sum is one chain (fast accumulation)",
    "promotion": "every {} terms are promoted to an fp32 total",
    "split_k": "the library splits each sum into {} parts",
    "split_scheme": "the library's split is {}",
    "profile": "the profile is {}",
    "tables": "functions are computed, not looked up in tables",
    "rewrite": "the graph is rewritten by {}",
    "no_rewrite": "the graph is not rewritten by {}",
}


def in_words(changes: Changes) -> str:
    return " and ".join(map(_phrase, changes))


def _phrase(change: Change) -> str:
    prefix, _, kind = change.name.rpartition("_")
    site = _SITES.get(prefix)
    if kind == "rounding" and prefix != "scale":
        return f"{site or 'values'} are rounded {_MODES.get(change.value, change.value)}"
    if kind == "subnormals":
        return f"{f'subnormal {site}' if site else 'subnormals'} are {_SUBNORMALS[change.value]}"
    if kind == "overflow":
        outcome = "saturates" if change.value == "saturate" else "gives infinity"
        return f"overflow{f' of {site}' if site else ''} {outcome}"
    recipe = f"{change.name} follows the recipe {{}}"
    return _PHRASES.get(str(change), _PHRASES.get(change.name, recipe)).format(change.value)
