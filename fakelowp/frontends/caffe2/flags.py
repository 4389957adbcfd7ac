"""The process-wide flags that GlobalInit sets."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from fakelowp.errors import Error, unknown
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import FP64

HALF = "glow_global_fp16"
CLAMP = "caffe2_fbgemm_fake_fp16_clamp"
CLAMP_DENORMS = "caffe2_fbgemm_fake_fp16_clamp_denorms"

_SWITCHES = {
    CLAMP: True,
    CLAMP_DENORMS: True,
    "fake_fp16_conversion_use_fp16_acc": False,
    "fake_fp16_conversion_use_nnpi": False,
    HALF: False,
    "glow_global_fp16_constants": True,
    "glow_global_fused_scale_offset_fp16": False,
    "glow_global_force_sls_fp16_accum": True,
    "glow_clip_fp16": False,
    "glow_clip_fp16_skip_inputs": True,
}
_LISTS = ("onnxifi_blacklist", "onnxifi_blacklist_ops")
# Flags for logging, threads or one vendor's compiler. They are accepted and change no result.
_OTHER_FAMILIES = ("caffe2_", "glow_", "onnxifi_")
_LOGGING = ("v", "vmodule", "minloglevel", "logtostderr", "alsologtostderr", "stderrthreshold", "log_dir")

_TRUTHS = {
    **dict.fromkeys(("1", "t", "true", "y", "yes"), True),
    **dict.fromkeys(("0", "f", "false", "n", "no"), False),
}

GIVEN: dict[str, str] = {}


def set_flags(arguments: Iterable[str]) -> None:
    """Takes `--name=value`, `--name value`, `--name` and `--noname`. Other flags keep their values."""
    words = list(map(str, arguments))
    parsed = {}
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if not word.startswith("-") or word.lstrip("-").isdecimal():
            continue  # the program's name, or the value of the flag before
        name, equals, value = word.lstrip("-").partition("=")
        name = name.replace("-", "_")
        if not equals and name.startswith("no") and name[2:] in _SWITCHES:
            name, value = name[2:], "0"
        elif not equals:
            value = "1" if following.startswith("-") else following
        parsed[name] = _checked(name, value)
    GIVEN.update(parsed)


def _checked(name: str, value: str) -> str:
    if name in _SWITCHES:
        if value.lower() not in _TRUTHS:
            raise Error(f"--{name} must be 0 or 1, not {value!r}")
        return str(int(_TRUTHS[value.lower()]))
    known = [*_SWITCHES, *_LISTS, *_LOGGING]
    is_misspelt = get_close_matches(name, known, cutoff=0.92)
    if name not in known and (is_misspelt or not name.startswith(_OTHER_FAMILIES)):
        raise unknown("flag", name, known)
    return value


def is_on(name: str, given: Mapping[str, str] | None = None) -> bool:
    return _TRUTHS.get((GIVEN if given is None else given).get(name, "").lower(), _SWITCHES[name])


def listed(name: str) -> list[str]:
    return [item.strip() for item in GIVEN.get(name, "").split(",") if item.strip()]


def follows_glow(profile: Profile) -> bool:
    return profile.arithmetic("SparseLengthsReduce").sparse_lengths.startswith("glow")


def knobs_for(profile: Profile, given: Mapping[str, str]) -> dict[str, str]:
    """What Glow's flags ask of a profile, apart from what its backend string has already settled."""
    if profile.format == FP64:
        return {}
    is_glow, settled, knobs = follows_glow(profile), profile.everywhere.keys(), {}
    if "format" in settled:
        is_narrow = profile.format.is_narrow or not is_glow
    else:  # Glow starts without fp16. Any other profile keeps its format until the flag says otherwise.
        is_narrow = is_on(HALF, given) or not (is_glow or HALF in given)
    rounds_constants = is_on("glow_global_fp16_constants", given)
    if not is_narrow:
        knobs = {"format": "fp32", "accumulator": "fp32"} | ({"fma": "false"} if is_glow else {})
    elif is_on("glow_clip_fp16", given):
        knobs = {"overflow": "saturate"}
        if is_glow:  # it clips results, constants and what it broadcasts, but nothing inside a sum
            inputs = "inf" if is_on("glow_clip_fp16_skip_inputs", given) else "saturate"
            knobs |= {
                "input_overflow": inputs,
                "constant_overflow": "saturate" if rounds_constants else inputs,
                "broadcast_overflow": "saturate",
                "product_overflow": "inf",
                "accumulator_overflow": "inf",
            }
    if is_glow and not (is_narrow and is_on("glow_global_fused_scale_offset_fp16", given)):
        knobs["sparse_lengths"] = "glow_wide_scale"
    if is_glow and is_narrow and not rounds_constants:
        knobs["int8"] = "glow_wide_bias"
    if profile.arithmetic("SparseLengthsReduce").sparse_lengths == "nnpi" and not is_narrow:
        knobs["sparse_lengths"] = "nnpi_fp32"
    return {name: value for name, value in knobs.items() if not settled & {name, name.rpartition("_")[2]}}
