"""Experience on disk, as Minari datasets. The format is described in docs/datasets.md."""
