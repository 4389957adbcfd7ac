from tests.checking.conftest import dump_dir  # noqa: F401
