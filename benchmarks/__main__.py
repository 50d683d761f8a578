"""Lists the benchmarks, or runs one. `python -m benchmarks NAME --help` gives its arguments."""

from __future__ import annotations

import argparse
import ast
import runpy
import sys
from pathlib import Path


def summaries() -> dict[str, str]:
    """The first sentence of each module's docstring, if it defines `main`. None of them is imported."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("[!_.]*")):
        source = path / "__main__.py" if path.is_dir() else path
        if source.suffix == ".py" and source.exists():
            module = ast.parse(source.read_bytes(), source)
            if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in module.body):
                text = " ".join((ast.get_docstring(module) or "").split())
                found[path.stem] = text.partition(". ")[0].removesuffix(".")
    return found


def main() -> None:
    benchmarks = summaries()
    width = max(map(len, benchmarks))
    parser = argparse.ArgumentParser(
        usage="python -m benchmarks [NAME [ARGS ...]]",
        prog="benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:{width}}  {summary}" for name, summary in benchmarks.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", nargs="?", choices=benchmarks, metavar="NAME", help="one of those below")
    if name := parser.parse_args(sys.argv[1:2]).name:
        del sys.argv[1]
        runpy.run_module(f"benchmarks.{name}", run_name="__main__", alter_sys=True)
    else:
        parser.print_help()


if __name__ == "__main__":
    main()
