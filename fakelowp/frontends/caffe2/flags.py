"""The process-wide flags that GlobalInit sets."""

from collections.abc import Iterable
from difflib import get_close_matches

from fakelowp.errors import Error, unknown

CLAMP = "caffe2_fbgemm_fake_fp16_clamp"
CLAMP_DENORMS = "caffe2_fbgemm_fake_fp16_clamp_denorms"

_SWITCHES = {
    CLAMP: True,
    CLAMP_DENORMS: True,
    "fake_fp16_conversion_use_fp16_acc": False,
    "fake_fp16_conversion_use_nnpi": False,
    "glow_global_fp16": False,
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


def is_on(name: str) -> bool:
    return GIVEN[name] == "1" if name in GIVEN else _SWITCHES[name]


def listed(name: str) -> list[str]:
    return [item.strip() for item in GIVEN.get(name, "").split(",") if item.strip()]
