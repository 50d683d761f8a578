"""The Sphinx settings of the site. `make docs` builds it."""

import sys
from pathlib import Path

import shmvec

DOCS = Path(__file__).parent
sys.path[:0] = [str(DOCS / "_site"), str(DOCS.parent)]  # For our extensions, and the tests' list of members.

project = "shmvec"
release = shmvec.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "docstrings", "pages"]
exclude_patterns = ["_site"]

#: The sidebar. A page that is missing here fails the build.
navigation = {
    "Start": ["self", "envs", "workers", "check"],
    "Migrate": ["Gymnasium and others <migration>", "sb3", "tianshou", "driver"],
    "Train": ["rollouts", "multi-agent", "episodes", "examples"],
    "Go faster": ["faster", "bench", "acceleration", "compiled"],
    "Run for days": ["faults", "checkpoints"],
    "Serve and scale out": ["server", "workerset", "datasets"],
    "Look up": ["api", "limits", "performance", "architecture", "contributing"],
}

myst_heading_anchors = 4
default_role = "literal"  # So backticks mean in a docstring what they mean in Markdown.
smartquotes_action = "D"  # Only dashes. Quotes in a docstring are Python's.

autodoc_member_order = "groupwise"
autodoc_typehints = "none"  # The docstrings give shapes and dtypes, which the annotations cannot.
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"shmvec {release}"
html_static_path = ["_site/static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
html_use_index = False
