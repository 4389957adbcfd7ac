"""Recorded cases. tests/samples/goldens/README.md describes their files."""

import numpy as np
from google.protobuf import text_format

import fakelowp
from fakelowp.caffe2 import workspace
from fakelowp.caffe2.onnxifi import onnxifi_caffe2_net
from fakelowp.frontends.caffe2 import flags
from fakelowp.frontends.caffe2.blobs import Int8Tensor, to_blob, to_tensors
from fakelowp.frontends.caffe2.schema import NetDef
from tests.shared_material import ROOT

SAMPLE = ROOT / "tests/samples/goldens"


class Golden:
    def __init__(self, path):
        with np.load(path) as file:
            self.fields = dict(file)
        self.name = path.stem
        self.net = text_format.Parse(str(self.fields["net"]), NetDef())
        self.types = {op.type for op in self.net.op}
        tensors = self._tensors("in.")
        self.inputs = {name: to_blob(name, tensors) for name in tensors if "." not in name}

    def _tensors(self, prefix):
        keys = [key for key in self.fields if key.startswith(prefix)]
        return {key.removeprefix(prefix).removesuffix(".data"): self.fields[key] for key in keys}

    def _start(self):
        flags.GIVEN.clear()
        workspace.GlobalInit(["caffe2", *str(self.fields["flags"]).split()])
        workspace.ResetWorkspace()

    def _run(self, net):
        for name, blob in self.inputs.items():
            workspace.FeedBlob(name, blob)
        workspace.RunNetOnce(net)
        return to_tensors({name: workspace.current().blobs[name] for name in self.net.external_output})

    def in_the_workspace(self):
        self._start()
        return self._run(self.net)

    def offloaded(self):
        """On the backend that FAKELOWP_BACKEND names. Fill operators go with the rest."""
        self._start()
        for name in str(self.fields["weights"]).split():
            workspace.FeedBlob(name, self.inputs[name])
        hints = {
            name: (blob[0] if isinstance(blob, Int8Tensor) else blob).shape
            for name, blob in self.inputs.items()
        }
        net = onnxifi_caffe2_net(self.net, hints)
        assert [op.type for op in net.op] == ["Onnxifi"], self.name
        return self._run(net)

    def as_a_model(self, backend):
        """Only the reference prepares weights, so it stands by for those nets that do."""
        self._start()
        prepares = any("Pack" in name or "RowwiseQuantized" in name for name in self.types - {"FbGemmPack"})
        return fakelowp.run(
            self.net, to_tensors(self.inputs), backend, fallback="reference" if prepares else None
        )

    def faults(self, results):
        free = self._tensors("free.")
        for name, expected in self._tensors("out.").items():
            actual = results[name]
            if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                yield f"{self.name}: {name} is {actual.dtype} {actual.shape}"
                continue
            compared = ~free.get(name, np.zeros(expected.shape, bool))
            criterion = "exact" if self.fields["exact"] else "allclose:{rtol},{atol}".format(**self.fields)
            if not (comparison := fakelowp.compare(actual[compared], expected[compared], criterion)).ok:
                yield f"{self.name}: {name} is off by up to {comparison.max_abs}"


def load(folder):
    cases = [Golden(path) for path in sorted(folder.glob("*.npz"))]
    assert cases
    return cases


def faults(cases, run):
    return [fault for case in cases for fault in case.faults(run(case))]
