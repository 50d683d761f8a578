PYTHON ?= python3
PIP = -m pip install --quiet --disable-pip-version-check
JOBS ?= 3
# Each folder gets a pytest of its own, since forking is slow from a process that has imported what all
# of them need. The longest start first.
LONGEST = $(addprefix tests/,engine snapshots vector benchmarks test_docs.py rollouts examples cli server envs policy workerset)
FOLDERS = $(sort $(patsubst %/,%,$(dir $(wildcard tests/*/test_*.py))))
SUITES = $(LONGEST) $(filter-out $(LONGEST),$(FOLDERS) $(wildcard tests/test_*.py))

.PHONY: demo test test-installs test-conda lint docs $(SUITES)

demo: .venv/.core
	.venv/bin/shmvec bench CartPole-v1

# Compiled first: under PYTHONDONTWRITEBYTECODE, each of a thousand workers would do that for itself.
test: .venv/.test .venv-legacy/.test
	.venv/bin/python -m compileall -q shmvec tests benchmarks
	$(MAKE) --no-print-directory --keep-going --output-sync --jobs=$(JOBS) $(SUITES)

$(SUITES):
	$(if $(filter tests/legacy,$@),.venv-legacy,.venv)/bin/python -m pytest -q $@

# Each extra alone, at the newest and at the lowest declared versions.
test-installs:
	PYTHON=$(PYTHON) bash .ci/installs

# The wheel under conda-forge's newest Python, for which torch and ale-py may have no build yet. It needs micromamba.
test-conda:
	bash .ci/conda

lint: .venv/.test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Any warning fails the build: a broken link, a malformed docstring, or a page that the sidebar lacks.
docs: .venv/.test
	rm -rf site
	.venv/bin/sphinx-build --quiet --fail-on-warning docs site

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) -c constraints.txt -e .
	touch $@

# torch comes first and by itself, so that nothing else chooses its version.
.venv/.test: .venv/.core
	.venv/bin/python $(PIP) torch==2.13.0
	.venv/bin/python $(PIP) -c constraints.txt -e ".[test,lint,docs]"
	touch $@

# Gymnasium 0.29.1 and numpy 1.26, with the envs that need them.
.venv-legacy/.test: pyproject.toml tests/legacy/requirements.txt
	$(PYTHON) -m venv .venv-legacy
	.venv-legacy/bin/python $(PIP) -r tests/legacy/requirements.txt -e .
	touch $@
