"""A device's arithmetic as immutable data. Nothing here computes on tensors."""

from fakelowp.profiles.arithmetic import KNOBS, Arithmetic, Rounding
from fakelowp.profiles.formats import Format, parse_format
from fakelowp.profiles.loading import builtin_names, load_builtin, load_profile, profile_from_toml
from fakelowp.profiles.profile import REWRITES, Profile
from fakelowp.profiles.tables import Table

__all__ = [
    "KNOBS",
    "REWRITES",
    "Arithmetic",
    "Format",
    "Profile",
    "Rounding",
    "Table",
    "builtin_names",
    "load_builtin",
    "load_profile",
    "parse_format",
    "profile_from_toml",
]
