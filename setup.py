"""Installs the top-level reference/ folder as fakelowp.reference; the rest is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

setup(
    packages=[
        *find_namespace_packages(include=["fakelowp", "fakelowp.*"], exclude=["*.__pycache__"]),
        "fakelowp.reference",
    ],
    package_dir={"fakelowp": "fakelowp", "fakelowp.reference": "reference"},
)
