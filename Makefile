# Each target sets up what it needs. For another Python or Django:
#   make test PYTHON=python3.13 VENV=.venv-6.0 PINS='django==6.0.*'
# A distribution's own Python is built with optimisations, which pyenv's lack, and runs the tests a
# quarter faster.
IS_SUITABLE = import ensurepip, sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell /usr/bin/python3 -c '$(IS_SUITABLE)' 2>/dev/null && echo /usr/bin/python3 || echo python3)
VENV ?= .venv
PINS ?=
BIN = $(VENV)/bin
# The tests start many processes, which should not each compile the source.
unexport PYTHONDONTWRITEBYTECODE
IN_PARALLEL = --numprocesses auto --dist loadfile
# The tests on real servers mostly wait, so two run on each core, and one more.
# conftest.py sets their order.
OVERSUBSCRIBED = --numprocesses $$((2 * $$(getconf _NPROCESSORS_ONLN) + 1)) --maxprocesses 12 \
	--dist loadfile --no-loadscope-reorder
# These use no database, so another one would only repeat them.
WITHOUT_DATABASE = tests/features/shedding/test_shedder.py \
	$(patsubst %,tests/stores/test_%.py,line prefetch properties steps stores timelines)

.PHONY: help install demo demo-traffic test test-fast test-postgresql bench lint messages screenshot

help:
	@echo "make demo             serve the demo shop on loopback (PORT=8000)"
	@echo "make demo-traffic     send two minutes of varied requests to the running demo"
	@echo "make install          install what the tests and lint need from pip"
	@echo "make test             run the tests (ARGS='-k login' goes to pytest)"
	@echo "make test-fast        run the in-process tests, which need only Redis and gettext"
	@echo "make test-postgresql  run the in-process tests on a throw-away PostgreSQL"
	@echo "make bench            measure speed and memory (ARGS='one_limit three_limits' picks cases)"
	@echo "make lint             check style, types and the direction of imports"
	@echo "make messages         bring the Chinese catalogue up to date, and compile all catalogues"
	@echo "make screenshot       take the README's picture of the dashboard again"

install: $(VENV)/has-dev

demo: $(VENV)/has-demo
	@$(BIN)/python -m project.demo

demo-traffic: $(VENV)/has-demo
	@$(BIN)/python -m project.traffic

test: $(VENV)/has-dev
	@.ci/install-missing redis sentinel nginx postgresql pgbouncer chromium curl openssl msgfmt
	$(BIN)/python -m pytest $(OVERSUBSCRIBED) $(ARGS)

# Sentinel, TLS and Cluster are slow to start, and `make test` has them.
test-fast: $(VENV)/has-dev
	@.ci/install-missing redis msgfmt
	$(BIN)/python -m pytest $(IN_PARALLEL) --ignore tests/deployment \
		--ignore tests/stores/test_topologies.py --ignore tests/stores/test_cluster.py $(ARGS)

test-postgresql: $(VENV)/has-dev
	@.ci/install-missing redis sentinel postgresql openssl msgfmt
	$(BIN)/python -m tests.on_postgresql $(IN_PARALLEL) --ignore tests/deployment \
		$(addprefix --ignore ,$(WITHOUT_DATABASE)) $(ARGS)

bench: $(VENV)/has-bench
	@.ci/install-missing redis postgresql nginx wrk
	@$(BIN)/python -m tests.benchmarks $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

messages: $(VENV)/has-dev
	@.ci/install-missing msgfmt
	cd ratelimit_app && ../$(BIN)/django-admin makemessages -l zh_Hans --no-location --no-obsolete
	cd ratelimit_app && ../$(BIN)/django-admin compilemessages

screenshot: $(VENV)/has-dev
	@.ci/install-missing redis chromium
	$(BIN)/python -m tests.screenshot

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or newer is needed. Name one: make PYTHON=python3.12 ..." >&2; exit 1; }
	@PYTHON='$(PYTHON)' .ci/install-missing venv
	$(PYTHON) -m venv $(VENV)

# Each of these files records that the extra of its name is installed.
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check $(foreach pin,$(PINS),'$(pin)') \
		--editable '.[$*]'
	@touch $@
