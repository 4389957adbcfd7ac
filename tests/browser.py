"""Opens a page in headless Chromium, and reports what the browser made of it."""

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

from tests.shared_material import require

# Each would add an element or an attribute, or end the one that it is in, if it were not escaped.
HOSTILE_NAMES = (
    "<script>document.title='owned'</script>",
    '"><img src=x onerror="document.title=\'owned\'">',
    "</title></text></svg></table><iframe>",
    "' onmouseover='document.title=1",
    "{{ 7 * 7 }} &amp; <!-- [/bold]",
)


@dataclass
class Page(HTMLParser):
    """The browser's own document, after it has run any script."""

    text: str = ""
    elements: list = field(default_factory=list)  # each a tag and its attributes

    def __post_init__(self):
        super().__init__()

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def assert_inert(self):
        """Nothing in the page runs, or loads anything else."""
        for tag, attributes in self.elements:
            assert tag not in ("script", "img", "iframe", "link", "object", "embed"), tag
            assert not any(name.startswith("on") or name == "src" for name in attributes), attributes
            assert not re.match(r"\s*(javascript:|https?:|//)", attributes.get("href") or ""), attributes


def open_page(path, screenshot=None, size=(1200, 900)):
    """Loads the HTML file at `path`, and saves a PNG of it as `screenshot` if that is given."""
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(chromium, "needs Chromium")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            *(chromium, "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
            *(
                "--disable-background-networking",
                "--host-resolver-rules=MAP * ~NOTFOUND",
                "--no-proxy-server",
            ),
            *("--hide-scrollbars", f"--user-data-dir={profile}", f"--window-size={size[0]},{size[1]}"),
            *([f"--screenshot={screenshot}"] if screenshot else []),
            *("--dump-dom", Path(path).resolve().as_uri()),
        ]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True)
    page = Page()
    page.feed(result.stdout)
    assert page.elements, result.stderr
    return page
