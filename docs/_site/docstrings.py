"""A Sphinx extension for the parts of our docstrings that Napoleon would misread."""

import re

CODE = re.compile(r"(±?)(`[^`]+`)(\w?)")
RETURNS = re.compile(r"^(Returns|Yields):\n((?:    .*\n?)+)", re.MULTILINE)
ENTRY = re.compile(r"^    (\w+(?:, \w+)*): ", re.MULTILINE)


def set_apart(match):
    """Docutils needs an escaped space where code touches its neighbour, as in ±`clip` or `Batch`es."""
    return "\\ ".join(filter(None, match.groups()))


def returns_field(match):
    """Napoleon takes all before a colon for a type. Ours is prose, or has an entry for each value."""
    title, body = match.groups()
    if not ENTRY.match(body):
        return f":{title}: {' '.join(body.split())}\n"
    _, *parts = ENTRY.split(body)
    entries = zip(parts[::2], parts[1::2], strict=True)
    return f":{title}:\n" + "".join(
        f"    * **{name}** -- {' '.join(text.split())}\n" for name, text in entries
    )


def translate(app, what, name, value, options, lines):
    text = "\n".join(lines) + "\n"
    text = CODE.sub(set_apart, text)
    text = re.sub(r"^    _\w+(, _\w+)*: Private\..*\n", "", text, flags=re.MULTILINE)
    lines[:] = RETURNS.sub(returns_field, text).splitlines()


def name_classes(app, what, name, value, options, signature, returns):
    """A class that is a default shows as its name, without its private module."""
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", signature or "") or signature, returns


def setup(app):
    app.connect("autodoc-process-signature", name_classes)
    app.connect("autodoc-process-docstring", translate, priority=400)  # Before Napoleon.
