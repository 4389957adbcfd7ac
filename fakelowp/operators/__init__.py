"""All that is known about the operators but their reference: a family a folder, with the same files in each.

records.py    what each operator is; see fakelowp/records.py
lowering.py   the emulator's steps and geometry
bound.py      the values that the claimed precisions allow
gradient.py   the backward, as forward nodes
cases.py      what sweeps draw
rewrites.py   what a profile's compiler does to the graph

A family leaves out those that it has no need of. The engines find the files by these names.
"""
