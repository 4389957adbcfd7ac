"""The backend that runs Onnxifi operators, as the --glow_* flags change it."""

import os

from fakelowp.backends import Backend, load_backend
from fakelowp.backends.loading import Spec
from fakelowp.backends.protocol import abilities_of
from fakelowp.frontends.caffe2 import flags


def chosen_backend() -> Backend:
    default = "onnxifi" if os.environ.get("OSS_ONNXIFI_LIB") else "emulator:nnpi"
    text = os.environ.get("FAKELOWP_BACKEND", "").strip() or default
    spec = Spec.parse(text)
    if spec.name == "onnxifi":  # the flags are the library's own
        added = {name: value for name, value in flags.GIVEN.items() if name.startswith("glow_")}
    elif profile := abilities_of(load_backend(text)).profile:
        added = flags.knobs_for(profile, flags.GIVEN)
    else:
        added = {"format": "fp16"} if flags.is_on(flags.HALF) and spec.name != "caffe2" else {}
    given = dict(spec.options)
    return load_backend(text + "".join(f",{key}={value}" for key, value in added.items() if key not in given))
