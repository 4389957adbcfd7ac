"""Real backends for tests. Each is loaded once for a test process."""

import json

from click.testing import CliRunner

from fakelowp.backends import list_backends, load_backend
from fakelowp.backends.loading import Spec
from fakelowp.cli import main
from tests.shared_material import require


def real_backend(text):
    listing = next(each for each in list_backends() if each.name == Spec.parse(text).name)
    require(listing.usable, f"needs {listing.name}: {listing.remedy}")
    return load_backend(text)


def sweep(arguments):
    """The exit status and the result of `fakelowp sweep`, run in this process."""
    done = CliRunner().invoke(
        main, ["sweep", *arguments.split(), "--jobs", "1", "--json"], catch_exceptions=False
    )
    return done.exit_code, json.loads(done.stdout)
