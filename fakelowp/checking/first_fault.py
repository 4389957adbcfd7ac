"""Finds where in a model two backends part, and cuts the case down to that place."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fakelowp.backends.answers import Saved
from fakelowp.backends.protocol import abilities_of
from fakelowp.checking.programs import Compiled, primary, require_support
from fakelowp.checking.sides import examine
from fakelowp.checking.verdict import Result, Verdict
from fakelowp.comparison.tensor import same_bits
from fakelowp.errors import Error
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.graph.partition import boundary
from fakelowp.graph.precision import is_mixed
from fakelowp.graph.rewrites import with_baselines
from fakelowp.profiles.formats import format_of

# Each costs two compilations.
_MOST_SUSPECTS = 16
# A pass is looked into node by node if more than this share of an output's intervals are wide.
_WIDE_SHARE = 0.1


def localise(finding: Result) -> Result:
    """The smallest part of the graph that fails in the same way, on its real inputs.

    A bound that was too wide for the whole graph is applied node by node, which may settle it, or find
    a fault that the outputs hide.
    """
    if any(abilities_of(side).whole_graph for side in (finding.backend, finding.against)):
        is_saved = type(finding.backend) is Saved and finding.comparison is not None
        return _Cutter(finding).among_saved() if is_saved else finding
    undecided = finding.verdict is Verdict.INCONCLUSIVE or (finding.ok and _has_wide_bound(finding))
    if len(finding.graph.nodes) < 2 or finding.output_gradients or not (finding.failed or undecided):
        return finding
    try:
        if finding.comparison is None:
            return _Cutter(finding).where_it_breaks()
        return _Cutter(finding).where_they_part()
    except Error as error:
        return _noting(finding, f"The model could not be examined node by node: {error}")


def _has_wide_bound(finding: Result) -> bool:
    tensors = finding.comparison.tensors.values() if finding.comparison is not None else ()
    return any(
        np.count_nonzero(~each.interval.narrow) > _WIDE_SHARE * each.actual.size or each.undecided
        for each in tensors
        if each.interval and not each.interval.is_likely
    )


def _noting(finding: Result, *notes: str) -> Result:
    return replace(finding, notes=(*notes, *finding.notes))


def _exposed(graph: Graph) -> Graph:
    used = [name for name in graph.producers if graph.uses[name]]
    return replace(graph, outputs=tuple(dict.fromkeys((*used, *graph.outputs))))


class _Cutter:
    def __init__(self, whole: Result) -> None:
        self.whole, self.graph = whole, whole.graph
        self.nodes = [
            node for node in self.graph.nodes if any(self.graph.uses[name] for name in node.outputs)
        ]
        self.values: Tensors = {}

    def where_they_part(self) -> Result:
        whole = self.whole
        exposed = self._examine(_exposed(self.graph), whole.feeds)
        if exposed.actual is None or exposed.expected is None:
            note = f"With its intermediates exposed, the model did not run: {exposed.headline}"
            return _noting(self.where_it_breaks() if whole.failed else whole, note)
        # The values of `exact` are of no type that the graph declares.
        use_expected = exposed.blames_against or primary(whole.backend).name == "exact"
        self.values = {**whole.feeds, **(exposed.expected if use_expected else exposed.actual)}
        changed = list(self._changed_by_exposing(exposed))
        notes = [
            f"Exposing the intermediates changed the outputs of {name}: it treats nodes differently when "
            "their results are kept, as by fusing them otherwise."
            for name in changed
        ]
        for node in self._suspects(exposed)[:_MOST_SUSPECTS]:
            if (alone := self._examine_part([node])).failed:
                return self._cut_down(alone, node, notes)
        if whole.failed:
            return self._by_bisection(notes)
        if not exposed.ok:
            return _noting(whole, *notes, f"Node by node it is not decided either: {exposed.headline}")
        if changed:
            return _noting(
                whole, *notes, "So exposed, every node is within its bound, but that is another run."
            )
        note = "The bound was too wide for the whole model, so each node was judged on its real inputs."
        assert exposed.comparison is not None
        tensors = {name: exposed.comparison.tensors[name] for name in self.graph.outputs}
        passed = replace(whole, verdict=Verdict.PASS, message="", notes=(note,), by_node=exposed.comparison)
        return replace(passed, comparison=replace(exposed.comparison, tensors=tensors))

    def among_saved(self) -> Result:
        """Judges each saved tensor on the nearest saved ones before it."""
        whole, graph = self.whole, self.graph
        assert isinstance(whole.backend, Saved) and whole.comparison is not None
        saved = whole.backend.tensors
        if saved.keys() <= set(graph.outputs):
            return whole
        self.values, parts = {**whole.feeds, **saved}, {}
        for node in self.nodes:
            if outputs := [name for name in node.outputs if name in saved]:
                unsaved = (
                    each for each in self.nodes if each is node or not saved.keys() >= set(each.outputs)
                )
                nodes = replace(graph, nodes=tuple(unsaved)).pruned(outputs).nodes
                part = self._examine_part(nodes, outputs)
                if part.failed:
                    return self._cut_down(part, node, [], "{} nodes since the saved tensors before it")
                parts[node] = part
        if doubtful := [part for part in parts.values() if not part.ok]:
            return _noting(whole, f"Node by node it is not decided: {doubtful[0].headline}")
        if whole.failed:
            return _noting(whole, "Each saved tensor is right, given the saved ones before it.")
        if not all(np.isfinite(array).all() for array in saved.values()):
            return whole  # an overflow may be right on its own inputs, and yet ruin the model
        tensors = {
            name: each
            for part in parts.values()
            if part.comparison
            for name, each in part.comparison.tensors.items()
        }
        note = f"{len(saved)} saved tensors were each judged on those before."
        return replace(
            whole,
            verdict=Verdict.PASS,
            message="",
            notes=(note,),
            by_node=replace(whole.comparison, tensors=tensors),
        )

    def where_it_breaks(self) -> Result:
        """The backend gave no values, so those of the other side serve as the real inputs."""
        whole = self.whole
        sound = whole.backend if whole.blames_against else whole.against
        graph = _exposed(with_baselines(self.graph))
        require_support(sound, graph)
        self.values = {**whole.feeds, **Compiled(sound, graph)(whole.feeds)}
        return (
            whole if whole.verdict is Verdict.HANG else self._by_bisection([])
        )  # each hang costs a time-out

    def _changed_by_exposing(self, exposed: Result) -> Iterator[str]:
        whole = self.whole
        for backend, before, after in (
            (whole.backend, whole.actual, exposed.actual),
            (whole.against, whole.expected, exposed.expected),
        ):
            if before and after and not all(same_bits(array, after[name]) for name, array in before.items()):
                yield backend.name

    def _suspects(self, exposed: Result) -> list[Node]:
        """Nodes whose outputs fail, in order. Under a tolerance, some only inherit their error."""
        assert exposed.comparison is not None
        tensors = exposed.comparison.tensors
        failing = {name for name, tensor in tensors.items() if not tensor.ok} if exposed.failed else set()
        return [node for node in self.nodes if not failing.isdisjoint(node.outputs)]

    def _by_bisection(self, notes: list[str]) -> Result:
        """No node fails alone, so this keeps nodes together: the shortest start that fails, then its end."""
        passing, failing, found = 0, len(self.nodes), self.whole
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if self._fails_alike(part := self._examine_part(self.nodes[:middle])):
                failing, found = middle, part
            else:
                passing = middle
        last = self.nodes[failing - 1]
        ancestors = self.graph.pruned([name for name in last.outputs if name]).nodes
        sizes = [size for size in (1, 2, 3, 4, 8, 16, 64) if size < len(ancestors)]
        for size in (*sizes, len(ancestors)):
            if self._fails_alike(part := self._examine_part(ancestors[-size:])):
                return self._cut_down(part, last, notes)
        return self._cut_down(found, last, notes)

    def _fails_alike(self, part: Result) -> bool:
        return part.verdict is self.whole.verdict

    def _cut_down(
        self, part: Result, node: Node, notes: list[str], several: str = "{} nodes that fail only together"
    ) -> Result:
        whole = self.whole
        position = f"node {self.graph.nodes.index(node) + 1} of {len(self.graph.nodes)}"
        place = f"{node} ({position}{f', in {node.module}' if node.module else ''})"
        start = "The backends first diverge at" if part.comparison is not None else "It first fails at"
        size = len(part.graph.nodes)
        scope = "that node alone" if size == 1 else several.format(size)
        lines = [f"{start} {place}. What follows is for {scope}, on the real inputs.", *notes]
        if whole.failed and whole.comparison is not None:
            figures = f"{whole.comparison.max_abs:.4g} absolute, {whole.comparison.max_rel:.4g} relative"
            lines.append(f"At the model's outputs: {whole.comparison.headline}; at most {figures}.")
        placement = whole.placement or part.placement
        return replace(_noting(part, *lines), first_node=node.name, placement=placement)

    def _examine(self, graph: Graph, feeds: Tensors) -> Result:
        whole = self.whole
        return examine(graph, feeds, whole.backend, whole.against, whole.criterion)

    def _examine_part(self, nodes: Sequence[Node], wanted: Sequence[str] = ()) -> Result:
        graph = self.graph
        reads, outputs = boundary(nodes, graph.uses)
        feeds, constants = {}, {}
        for name in reads:
            array = graph.constants[name] if name in graph.constants else self.values[name]
            # A compiler needs computed sizes and axes to be known, as they were in the whole graph.
            is_size = name in graph.producers and not format_of(array.dtype) and array.ndim < 2
            if name in graph.constant_names or (is_size and array.dtype.name == "int64"):
                constants[name] = self._as_declared(name, array)
            else:
                feeds[name] = array
        inputs = {name: TensorType(self._as_declared(name, array).dtype) for name, array in feeds.items()}
        part = Graph(
            tuple(nodes),
            inputs,
            tuple(wanted or outputs),
            constants,
            graph.name,
            is_mixed(graph),
            opset=graph.opset,
        )
        return self._examine(part, feeds)

    def _as_declared(self, name: str, array: np.ndarray) -> np.ndarray:
        dtype = self.graph.types.get(name, TensorType()).dtype
        with np.errstate(all="ignore"):
            return array if dtype is None else array.astype(dtype, copy=False)
