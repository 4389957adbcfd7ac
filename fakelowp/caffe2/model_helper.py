"""caffe2.python.model_helper: a net, and the net that makes its parameters."""

from typing import Any

from fakelowp.caffe2 import core


class Initializer:
    """A fill operator and its arguments."""

    def __init__(self, operator_name: str | None = None, **arguments: Any) -> None:
        self.operator_name, self.operator_kwargs = operator_name, arguments


class ModelHelper:
    """Whatever it lacks is its net's, so `model.Relu(...)` adds an operator."""

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,
        skip_sparse_optim: bool = False,
        param_model: "ModelHelper | None" = None,
        arg_scope: dict[str, Any] | None = None,
    ) -> None:
        self.name, self.init_params = name or "model", init_params
        self.net = core.Net(self.name)
        self.param_init_net: core.Net = (
            param_model.param_init_net if param_model else core.Net(f"{self.name}_init")
        )
        self._tags: dict[core.BlobReference, str | None] = param_model._tags if param_model else {}
        self.arg_scope = {
            "order": "NCHW",
            "use_cudnn": True,
            "cudnn_exhaustive_search": False,
            **(arg_scope or {}),
        }

    def create_param(
        self, param_name: Any, shape: Any, initializer: Initializer, tags: str | None = None
    ) -> Any:
        """Without `init_params`, the blob is expected to be in the workspace already."""
        blob = (
            param_name if isinstance(param_name, core.BlobReference) else core.ScopedBlobReference(param_name)
        )
        if self.init_params and initializer.operator_name:
            getattr(self.param_init_net, initializer.operator_name)(
                [], blob, shape=shape, **initializer.operator_kwargs
            )
        self.AddParameter(blob := core.BlobReference(blob, self.param_init_net), tags)
        return blob

    def AddParameter(self, param: core.BlobReference, tags: str | None = None) -> None:
        self._tags[param] = tags

    def _tagged(self, *tags: str | None, namescope: str | None = "") -> list[core.BlobReference]:
        scope = core.ScopedName("") if namescope is None else namescope
        return [blob for blob, tag in self._tags.items() if tag in tags and str(blob).startswith(scope)]

    weights = property(lambda self: self._tagged("WEIGHT"))
    biases = property(lambda self: self._tagged("BIAS"))
    params = property(lambda self: self.GetParams(""))

    def GetParams(self, namescope: str | None = None) -> list[core.BlobReference]:
        return self._tagged("WEIGHT", "BIAS", None, namescope=namescope)

    def GetComputedParams(self, namescope: str | None = None) -> list[core.BlobReference]:
        return self._tagged("COMPUTED_PARAM", namescope=namescope)

    def GetAllParams(self, namescope: str | None = None) -> list[core.BlobReference]:
        return self.GetParams(namescope) + self.GetComputedParams(namescope)

    def InitProto(self) -> Any:
        return self.param_init_net.Proto()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.net, name)
