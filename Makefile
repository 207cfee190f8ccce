PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint flags install

demo: .venv/installed
	$(BIN)/python train.py --num_gpus 4 --device cpu --model_dir runs/demo
	$(BIN)/python evaluate.py --num_gpus 4 --device cpu --model_dir runs/demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# models/ and data/ are inside the package only once it is installed, so the type and import
# checks read a copy that is laid out that way.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/source && mkdir -p build/source
	cp -R towers train.py evaluate.py build/source
	cp -R models data build/source/towers
	cd build/source && ../../$(BIN)/mypy --config-file ../../setup.cfg --cache-dir ../mypy .
	cd build/source && ../../$(BIN)/lint-imports ../../setup.cfg --no-cache

flags: .venv/installed
	$(BIN)/python -m towers.cli.reference > docs/flags.md

install: .venv/installed

.venv/installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev,mlflow,pretrained,report,onnx,openvino,s3,serve]"
	touch .venv/installed $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "towergrad needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
