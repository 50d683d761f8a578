"""The version, apart from `__init__` so that modules can read it without an import circle."""

__version__ = "0.2.0"
