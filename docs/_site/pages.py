"""A Sphinx extension that adds to the pages all that plain Markdown cannot say.

That is the sidebar, a page for each public name, a page for each Python file that the manual links to, and a
link wherever a public name stands in backticks.
"""

import inspect
import re
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

import shmvec
from shmvec.workers.options import PoolOptions
from tests.test_public_api import INTERNAL, public_members

DOCS = Path(__file__).parents[1]
GENERATED = DOCS / "generated"
SOURCE_LINK = re.compile(r"\]\(\.\./([\w/]+\.py)\)")
OPTIONS = f"{PoolOptions.__module__}.PoolOptions"


def toctree(entries, *options):
    return "\n".join(["", "```{toctree}", ":hidden:", *options, "", *entries, "```", ""])


def members_of(cls):
    """Those that shmvec defines, on whichever base class."""
    return [member for member, _ in public_members(cls) if member != "__init__"]


def autoclass(name, cls):
    members = members_of(cls)
    options = [f":members: {', '.join(members)}"] if members else []
    if issubclass(cls, Exception):
        options.append(":show-inheritance:")
    signature = "()" if name == "Rollout" or "__init__" in INTERNAL.get(name, ()) else ""  # Users make none.
    return "\n   ".join([f".. autoclass:: shmvec.{name}{signature}", *options]) + "\n"


def write_pages(app):
    directives = {"PoolOptions": f".. autoclass:: {OPTIONS}()\n"}
    for name in shmvec.__all__:
        value = getattr(shmvec, name)
        is_class = inspect.isclass(value)
        directives[name] = autoclass(name, value) if is_class else f".. autofunction:: shmvec.{name}\n"
    pages = {f"{name}.rst": f"{name}\n{'=' * len(name)}\n\n{text}" for name, text in directives.items()}
    for page in DOCS.glob("*.md"):
        for path in SOURCE_LINK.findall(page.read_text()):
            listing = f"```{{literalinclude}} /../{path}\n```\n"
            pages[f"{path}.md"] = f"---\norphan: true\nnosearch: true\n---\n# `{path}`\n\n{listing}"
    for stale in GENERATED.rglob("*.*"):
        stale.unlink()
    for path, text in pages.items():
        (GENERATED / path).parent.mkdir(parents=True, exist_ok=True)
        (GENERATED / path).write_text(text)


def extend_page(app, docname, source):
    source[0] = SOURCE_LINK.sub(r"](generated/\1.md)", source[0])
    if docname == "index":
        for caption, pages in app.config.navigation.items():
            source[0] += toctree(pages, f":caption: {caption}")
    elif docname == "api":
        names = sorted([*shmvec.__all__, "PoolOptions"], key=str.lower)
        source[0] += toctree(f"generated/{name}" for name in names)


def link_targets():
    """What each spelling of a name links to. A field has no entry of its own, so it is not among them."""
    targets = {"PoolOptions": OPTIONS, OPTIONS: OPTIONS}
    for name in shmvec.__all__:
        value = getattr(shmvec, name)
        members = [f"{name}.{member}" for member in members_of(value)] if inspect.isclass(value) else []
        for each in [name, *members]:
            targets[each] = targets[f"shmvec.{each}"] = f"shmvec.{each}"
    return targets


def link_names(app, doctree):
    targets = link_targets()
    for code in list(doctree.findall(nodes.literal)):
        is_linked = isinstance(code.parent, nodes.reference | nodes.title | addnodes.pending_xref)
        if (target := targets.get(code.astext())) and not is_linked:
            link = addnodes.pending_xref("", code.deepcopy(), refdomain="py", reftype="obj", reftarget=target)
            link["refwarn"] = True  # So a name that the reference lacks fails the build.
            code.replace_self(link)


def setup(app):
    app.add_config_value("navigation", {}, "env")
    app.connect("builder-inited", write_pages)
    app.connect("source-read", extend_page)
    app.connect("doctree-read", link_names)
