"""Explains the planted faults from the dumps of their shrunk cases, as a user of a sweep would."""

from fakelowp.checking import examine, make_dump
from fakelowp.checking.explanation import explain_dump
from fakelowp.dumps import read_dump, write_dump
from fakelowp.strategies import case_at
from fakelowp.strategies.shrinking import shrink

EXAMPLES = 200


def explained(fault, seed, folder, seconds, thorough=True):
    """None if the fault was not caught."""
    if not (caught := fault.first_catch(seed, EXAMPLES)):
        return None
    backend, against = fault.backend, fault.against

    def examined(case):
        return examine(case.graph, case.feeds, backend, against, "exact")

    case = shrink(
        case_at(fault.operator, seed, caught[0] - 1),
        lambda case: examined(case).failed,
        lambda case: against.compile(case.graph)(case.feeds),
        tries=400,
    )
    dump = read_dump(write_dump(make_dump(examined(case)), folder))
    return explain_dump(dump, seconds, thorough)


def is_right(fault, explanation):
    """The true cause is listed; for a fault in logic, none is."""
    return fault.knobs in explanation.matches if fault.knobs else not explanation.matches
