"""Build with `sphinx-build -W docs docs/_build`."""

from importlib.metadata import version as installed_version

project = "gpytorch_metric"
release = installed_version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_default_options = {
    "members": True,
    "inherited-members": "Module,Kernel,Distribution,MultivariateNormal,BaseException,int,tuple",
}


def skip_foreign(app, what, name, member, skip, options):
    """Leave what torch, GPyTorch, BoTorch and scikit-learn define to their own manuals."""
    origin = getattr(getattr(member, "fget", member), "__module__", None) or ""
    is_code = callable(member) or isinstance(member, property)
    return True if what != "module" and is_code and not origin.startswith(project) else None


def setup(app):
    app.connect("autodoc-skip-member", skip_foreign)
