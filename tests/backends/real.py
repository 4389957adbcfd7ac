"""Real backends for tests. Each is loaded once for a test process."""

from fakelowp.backends import list_backends, load_backend
from tests.shared_material import require


def real_backend(text):
    listing = next(each for each in list_backends() if each.name == text.split(",")[0])
    require(listing.usable, f"needs {listing.name}: {listing.remedy}")
    return load_backend(text)
