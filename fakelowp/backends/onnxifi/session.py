"""One graph inside a library, from onnxInitBackend to its release, with the calls in Caffe2's order."""

import ctypes
import time
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_int32, c_size_t, c_uint64, c_void_p

from fakelowp.backends.onnxifi import abi
from fakelowp.backends.onnxifi.library import OnnxifiLibrary
from fakelowp.backends.workers import Caveat
from fakelowp.errors import BackendFailure, CompileFailure, Hang, Unsupported
from fakelowp.frontends.caffe2.blobs import Blob

# A run that timed out may yet write to its tensors, so those are never freed.
_abandoned: list[object] = []


class Session:
    def __init__(
        self,
        library: OnnxifiLibrary,
        for_netdef: bool,
        payload: bytes,
        weights: Sequence[tuple[str, Blob]],
        max_seq_size: int,
    ) -> None:
        self._library, functions = library, library.functions
        self._backend, self._graph = c_void_p(), c_void_p()
        described = abi.Descriptors(weights)
        with ExitStack() as stack:
            stack.callback(lambda: described)  # Glow does not copy the weights, so they outlive the graph
            backend_id = library.take_id(for_netdef)
            stack.callback(functions["onnxReleaseBackendID"], backend_id)
            no_properties = (c_uint64 * 1)()
            library.call(
                "onnxInitBackend", backend_id, no_properties, byref(self._backend), failure=CompileFailure
            )
            stack.callback(functions["onnxReleaseBackend"], self._backend)
            status = functions["onnxInitGraph"](
                self._backend,
                None,
                len(payload),
                payload,
                *described.arguments,
                byref(self._graph),
                max_seq_size,
                None,
            )
            if status:
                failure = Unsupported if abi.is_refusal(status) else CompileFailure
                raise failure(f"onnxInitGraph returned {abi.describe_status(status)}")
            stack.callback(functions["onnxReleaseGraph"], self._graph)
            self._set_and_run = library.extension(backend_id, "onnxSetIOAndRunGraph")
            self._wait_for = library.extension(backend_id, "onnxWaitEventFor")
            if self._set_and_run and not (
                self._wait_for and library.extension(backend_id, "onnxGetCurrentBatchSize")
            ):
                warnings.warn(
                    f"{library.path} offers onnxSetIOAndRunGraph without both onnxWaitEventFor and "
                    "onnxGetCurrentBatchSize; fakelowp can run it, but Caffe2 cannot",
                    Caveat,
                    stacklevel=1,
                )
            self._resources = stack.pop_all()
        self._release = weakref.finalize(self, self._resources.close)

    def run(self, inputs: abi.Descriptors, outputs: abi.Descriptors, timeout_ms: int) -> None:
        """A timeout of 0 is no limit."""
        before, after = abi.event_fence(), abi.event_fence()
        try:
            self._start(inputs, outputs, before, after)
            self._wait(after.event, timeout_ms)
        except (Hang, KeyboardInterrupt):
            # Releasing a graph or an event that is still in use would block or crash.
            self._release.detach()
            _abandoned.append((self._resources, inputs, outputs))
            before = after = abi.event_fence()
            raise
        finally:
            for event in filter(None, (after.event, before.event)):
                self._library.functions["onnxReleaseEvent"](event)

    def _start(
        self, inputs: abi.Descriptors, outputs: abi.Descriptors, before: abi.Fence, after: abi.Fence
    ) -> None:
        tensors, call = (*inputs.arguments, *outputs.arguments), self._library.call
        if self._set_and_run:
            if status := self._set_and_run(self._graph, *tensors, byref(after), None):
                raise BackendFailure(f"onnxSetIOAndRunGraph returned {abi.describe_status(status)}")
            return
        call("onnxSetGraphIO", self._graph, *tensors)
        call("onnxInitEvent", self._backend, byref(event := c_void_p()))
        before.event = event.value
        call("onnxRunGraph", self._graph, byref(before), byref(after))
        call("onnxSignalEvent", event)

    def _wait(self, event: int | None, timeout_ms: int) -> None:
        state, status, message = c_int32(), c_int32(), ctypes.create_string_buffer(4096)
        if self._wait_for:
            length = c_size_t(len(message))
            if error := self._wait_for(
                event, timeout_ms, byref(state), byref(status), message, byref(length)
            ):
                raise BackendFailure(f"onnxWaitEventFor returned {abi.describe_status(error)}")
            is_done = state.value == abi.SIGNALLED
        elif is_done := not timeout_ms or self._poll(event, timeout_ms):
            status.value = self._library.functions["onnxWaitEvent"](event)
        if not is_done:
            raise Hang(f"the run was still pending after {timeout_ms:,} ms")
        if status.value:
            reason = f": {message.value.decode(errors='replace')}" if message.value else ""
            raise BackendFailure(f"the run ended with {abi.describe_status(status.value)}{reason}")

    def _poll(self, event: int | None, timeout_ms: int) -> bool:
        deadline, state = time.monotonic() + timeout_ms / 1000, c_int32()
        while True:
            self._library.call("onnxGetEventState", event, byref(state))
            if state.value == abi.SIGNALLED or time.monotonic() > deadline:
                return state.value == abi.SIGNALLED
            time.sleep(0.001)
