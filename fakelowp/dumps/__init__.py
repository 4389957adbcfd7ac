"""A failing case as one self-contained folder."""

from fakelowp.dumps.folders import dump_root, new_folder
from fakelowp.dumps.reading import dump_folder, read_dump
from fakelowp.dumps.record import Dump, Side, Trials
from fakelowp.dumps.wording import describe_case, replay_command
from fakelowp.dumps.writing import write_dump

__all__ = [
    "Dump",
    "Side",
    "Trials",
    "describe_case",
    "dump_folder",
    "dump_root",
    "new_folder",
    "read_dump",
    "replay_command",
    "write_dump",
]
