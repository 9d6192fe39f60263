VENV ?= .venv
BIN := $(VENV)/bin
# uv finds or downloads the interpreter in .python-version. Any python3 can install uv itself.
UV ?= $(or $(shell command -v uv),build/uv/bin/uv)
# Compiling every module is slow, so it is left to the first import unless its cache is off.
export UV_COMPILE_BYTECODE ?= $(if $(PYTHONDONTWRITEBYTECODE),1,0)
INSTALL := $(UV) pip install --quiet --python $(VENV) --constraints deploy/constraints.txt

LINKED := build/linked

.PHONY: install install-dev install-train models demo test lint linked lock

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev
install-train: $(VENV)/.installed-train

# One day of a small clinic, generated from scikit-image's CC0 retina. No patient in it is real.
demo: $(VENV)/.installed
	$(BIN)/python -m benchmarks.demo demo/made-photographs
	$(BIN)/opticdisc run demo/made-photographs --out demo/made-results \
		--name-pattern '(?P<patient>[^_]+)_(?P<date>[^_]+)_(?P<eye>[LR])'
	$(BIN)/opticdisc sheet made-6 --run demo/made-results --out demo/sheet.html
	@echo; echo "The day's list. These patients are made from one public photograph:"
	@cat demo/made-results/patients.csv
	@echo; echo "To open the review page: $(BIN)/opticdisc web demo/made-results"

# A test that needs a missing program or package skips, and -rs names it.
test: $(VENV)/.installed-dev
	$(BIN)/pytest -rs $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev linked
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(LINKED) && $(abspath $(BIN))/mypy --cache-dir $(CURDIR)/.mypy_cache
	cd $(LINKED) && $(abspath $(BIN))/import-linter lint --no-cache --no-logo

# The installed package layout, as symbolic links: mypy and import-linter ignore `package-dir`.
linked:
	rm -rf $(LINKED)
	mkdir -p $(LINKED)/opticdisc
	ln -s $(CURDIR)/pyproject.toml $(LINKED)
	ln -s $(abspath $(wildcard opticdisc/*) migrations orchestrator shared workers) $(LINKED)/opticdisc

# Pin what the image and the systemd units install. UV_ARGS=--upgrade upgrades the pins.
lock: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --universal --no-annotate \
		--custom-compile-command "make lock" --output-file deploy/constraints.txt $(UV_ARGS)

# Every shipped model and policy, from the directory SETS with the datasets of docs/model-card.md.
START ?= shipped
TRAINING_SETS := drishti-gs refuge refuge-crops rim-one-dl idrid idrid-centres palm drions acrima grape
models: install-train
	$(BIN)/opticdisc train $(addprefix $(SETS)/,$(TRAINING_SETS)) --survey $(SETS)/eyepacs \
		--same-graders refuge,refuge-crops --start $(START) \
		--steps 8000 --locator-steps 6400 --fold-steps 2000 --out build/models $(TRAIN_ARGS)
	cp build/models/*.onnx build/models/*.npz workers/weights/
	cp build/models/*.toml shared/decision/policies/

# Outside the clone, because pyenv's python3 fails in it unless pyenv has the .python-version.
build/uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/build/uv"
	build/uv/bin/pip install --quiet --disable-pip-version-check uv

# A timestamp file, because an environment of another interpreter must be replaced.
$(VENV)/.created: .python-version | $(UV)
	$(UV) venv --quiet --clear $(VENV)
	touch $@

$(VENV)/.installed: pyproject.toml deploy/constraints.txt $(VENV)/.created | $(UV)
	@echo "Installing opticdisc into $(VENV)"
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml deploy/constraints.txt $(VENV)/.created | $(UV)
	$(INSTALL) --editable '.[$*]'
	touch $@ $(VENV)/.installed
