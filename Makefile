PYTHON ?= python3

.PHONY: demo test test-core lint bench clean

# Each target installs what it needs into an environment of its own. The demo's has NumPy, and no other framework.
demo: .venv-demo/.ready
	rm -rf build/demo && mkdir -p build/demo
	cd build/demo && PATH="$(CURDIR)/.venv-demo/bin:$$PATH" sh ../../examples/demo/run.sh

test: .venv/.ready
	.venv/bin/python -m pytest -n 2 $(ARGS)

test-core: .venv-core/.ready
	.venv-core/bin/python -m pytest -n 2 $(ARGS)

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict optrace adapters
	.venv/bin/lint-imports

bench: .venv-peers/.ready
	TORCH_CPP_LOG_LEVEL=ERROR .venv-peers/bin/python -m benchmarks.peers $(ARGS)

clean:
	rm -rf .venv .venv-* build

.venv/.ready: WHAT = -e '.[test,lint]'
.venv-core/.ready: WHAT = -e '.[test-core]'
.venv-demo/.ready: WHAT = -e .
.venv-peers/.ready: WHAT = -e '.[test]' einops matplotlib openpyxl pandas psutil pytz pyyaml tensorboard
.venv-peers/.ready: ALSO = $(@D)/bin/python -m pip install --quiet --no-deps flashinfer-python mindstudio-probe

%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(WHAT)
	$(ALSO)
	touch $@
