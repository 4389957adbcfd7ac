"""The backend that runs Onnxifi operators, as the --glow_* flags change it."""

import os

from fakelowp.backends import Backend, load_backend
from fakelowp.backends.loading import Spec
from fakelowp.backends.protocol import abilities_of
from fakelowp.frontends.caffe2 import flags
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import FP64

_FP16 = "glow_global_fp16"


def chosen_backend() -> Backend:
    default = "onnxifi" if os.environ.get("OSS_ONNXIFI_LIB") else "emulator:nnpi"
    text = os.environ.get("FAKELOWP_BACKEND", "").strip() or default
    spec = Spec.parse(text)
    if spec.name == "onnxifi":  # the flags are the library's own
        added = {name: value for name, value in flags.GIVEN.items() if name.startswith("glow_")}
    elif profile := abilities_of(load_backend(text)).profile:
        added = _knobs(profile)
    else:
        added = {"format": "fp16"} if flags.is_on(_FP16) and spec.name != "caffe2" else {}
    given = dict(spec.options)
    return load_backend(text + "".join(f",{key}={value}" for key, value in added.items() if key not in given))


def _knobs(profile: Profile) -> dict[str, str]:
    """What the flags ask of a profile, apart from what its backend string has already settled."""
    if profile.format == FP64:
        return {}
    recipe = profile.arithmetic("SparseLengthsReduce").sparse_lengths
    is_glow = recipe.startswith("glow")
    # Glow starts without fp16. Any other profile keeps its format until the flag says otherwise.
    is_narrow = flags.is_on(_FP16) or "format" in profile.everywhere or not (is_glow or _FP16 in flags.GIVEN)
    knobs = {}
    if not is_narrow:
        knobs = {"format": "fp32", "accumulator": "fp32"} | ({"fma": "false"} if is_glow else {})
    elif flags.is_on("glow_clip_fp16"):
        knobs = _glow_clipping() if is_glow else {"overflow": "saturate"}
    if is_glow and not (is_narrow and flags.is_on("glow_global_fused_scale_offset_fp16")):
        knobs["sparse_lengths"] = "glow_wide_scale"
    if recipe == "nnpi" and not is_narrow:
        knobs["sparse_lengths"] = "nnpi_fp32"
    settled = profile.everywhere.keys()
    return {name: value for name, value in knobs.items() if not settled & {name, name.rpartition("_")[2]}}


def _glow_clipping() -> dict[str, str]:
    """Glow clips results, constants and what it broadcasts, but no product."""
    inputs = "inf" if flags.is_on("glow_clip_fp16_skip_inputs") else "saturate"
    return {
        "overflow": "saturate",
        "input_overflow": inputs,
        "constant_overflow": "saturate" if flags.is_on("glow_global_fp16_constants") else inputs,
        "broadcast_overflow": "saturate",
        "product_overflow": "inf",
    }
