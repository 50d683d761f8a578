"""The user's own modules in a worker. Each worker imports them for itself, so two things need care: a
replacement must run the source that the first workers ran, and values that the script changed are missing."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from shmvec.ownership import is_library, is_library_file
from shmvec.pickling.summary import summarize

#: For each module, summaries of its values: just after its import, and now.
Settings = dict[str, tuple[dict[str, bytes], dict[str, bytes]]]


class Source(NamedTuple):
    path: str
    text: bytes


def own_files() -> dict[str, str]:
    """The source file of each of the user's modules that this process has imported."""
    files = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()
    }
    return {
        name: file
        for name, file in files.items()
        if isinstance(file, str)
        and file.endswith(".py")
        and not (is_library(name) or name.endswith("main__"))
    }


def differing_settings(settings: Settings) -> Iterator[str]:
    """In the trainer: the names of values that a worker never had as they are here."""
    for module, (imported, current) in settings.items():
        for name, summary in _summaries(sys.modules.get(module)).items():
            if summary not in (imported.get(name), current.get(name)):
                yield f"{module}.{name}"


def _summaries(module: ModuleType | None) -> dict[str, bytes]:
    values = dict(getattr(module, "__dict__", {}))
    for name, value in list(values.items()):
        if isinstance(value, type) and value.__module__ == values["__name__"]:
            values |= {f"{name}.{attribute}": each for attribute, each in vars(value).items()}
    return {name: summarize(x, code=False) for name, x in values.items() if _may_be_setting(name, x)}


def _may_be_setting(name: str, value: Any) -> bool:
    generated = name.rpartition(".")[2].startswith("__")  # By Python itself, or by `torch.compile`.
    return not (generated or "cache" in name.lower() or issubclass(type(value), ModuleType))


class OwnModuleFinder:
    """A worker's first entry in `sys.meta_path`."""

    def __init__(
        self, sources: Mapping[str, Source], files: Mapping[str, str], report: Callable[[str, Source], Any]
    ) -> None:
        """Modules in `sources` are loaded from there, and the source of any other goes to `report`. `files`
        are the trainer's `own_files`, for those that it loaded from outside `sys.path`."""
        self.sources, self.report, self._files = sources, report, files
        self.imported: dict[str, dict[str, bytes]] = {}

    def note_loaded(self) -> None:
        """For a worker that has imported some already, by running the script."""
        for name, path in own_files().items():
            self.report(name, Source(path, Path(path).read_bytes()))
            self.imported[name] = _summaries(sys.modules[name])

    def settings(self) -> Settings:
        return {name: (first, _summaries(sys.modules.get(name))) for name, first in self.imported.items()}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name in self.sources:
            return self._spec(name, self.sources[name].path)
        if name.partition(".")[0] in sys.stdlib_module_names:  # The code below may import those lazily.
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if type(spec.loader) is SourceFileLoader and not is_library_file(name, spec.loader.path):
                    spec.loader = _Loader(name, spec.loader.path, self)
                return spec
        return self._spec(name, self._files[name]) if name in self._files else None

    def _spec(self, name: str, path: str) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path, self))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, finder: OwnModuleFinder) -> None:
        super().__init__(name, path)
        self._finder = finder

    def get_code(self, fullname: str | None) -> CodeType | None:
        if source := self._finder.sources.get(self.name):
            return self.source_to_code(source.text, self.path)
        self._finder.report(self.name, Source(self.path, self.get_data(self.path)))
        return super().get_code(self.name)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._finder.imported[self.name] = _summaries(module)
