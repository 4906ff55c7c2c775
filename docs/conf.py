"""Build with `sphinx-build -W docs docs/_build`."""

from importlib.metadata import version as installed_version

project = "gpytorch_metric"
release = installed_version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
