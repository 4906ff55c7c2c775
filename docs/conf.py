"""Build with `sphinx-build -W docs docs/_build`."""

import gpytorch

import gpytorch_metric as gm

project = "gpytorch_metric"
release = gm.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_heading_anchors = 3
python_use_unqualified_type_names = True
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_default_options = {
    "members": True,
    "inherited-members": "Module,Kernel,Distribution,BaseException,int,tuple,Space,Estimate",
}


# The class attributes by which spaces and models tell the library what they can do.
TRAITS = {"checkpoint_kind", "settings", "working_dtype", "axes", "inputs", "batch_shape"}


def skip(app, what, name, member, skipped, options):
    """Leave out traits, what other packages define, and overrides that add nothing to their base's words."""
    code = getattr(member, "fget", None) or getattr(member, "func", member)
    if what == "module":
        return None
    if name in TRAITS or isinstance(member, bool) or (name == "validity" and member and not callable(code)):
        return True
    if not callable(code):
        return None
    repeated = not code.__doc__ and (hasattr(gm.Space, name) or hasattr(gpytorch.kernels.Kernel, name))
    foreign = not (getattr(code, "__module__", None) or "").startswith(project)
    return True if repeated or foreign else None


def drop_alias(app, what, name, member, options, lines):
    """A named tuple's own text for a field says only where it stands."""
    if lines and lines[0].startswith("Alias for field"):
        lines.clear()


def setup(app):
    app.connect("autodoc-process-docstring", drop_alias)
    app.connect("autodoc-skip-member", skip)
