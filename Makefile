PYTHON ?= python3

# With `worksteal`, each worker takes whole runs of neighbouring tests, so it seldom builds a fixture that the other has.
PYTEST = python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-quick test-core test-oldest test-gpu find-gpu lint bench clean

# Each target installs what it needs into an environment of its own. The demo's has NumPy, and no other framework.
demo: .venv-demo/.ready
	rm -rf build/demo && mkdir -p build/demo
	cd build/demo && PATH="$(CURDIR)/.venv-demo/bin:$$PATH" sh ../../examples/demo/run.sh

# The tests' processes share the cores, so an idle thread of PyTorch or OpenBLAS must sleep, and not spin while it waits.
test test-quick test-core test-oldest: export OMP_WAIT_POLICY = passive
test test-quick test-core test-oldest: export OPENBLAS_THREAD_TIMEOUT = 4

test: .venv/.ready
	.venv/bin/$(PYTEST) $(ARGS)

# The tests that are not marked `slow`, in under a minute.
test-quick: .venv/.ready
	.venv/bin/$(PYTEST) -m 'not slow' $(ARGS)

test-core: .venv-core/.ready
	.venv-core/bin/$(PYTEST) $(ARGS)

# The core tests, on the oldest version of each dependency that pyproject.toml allows. `NOT_ON_OLDEST=` leaves none out.
test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/$(PYTEST) $(addprefix --ignore=tests/,$(NOT_ON_OLDEST)) $(ARGS)

# These spend most of their time starting processes, or filling disks.
NOT_ON_OLDEST = test_docs.py test_packaging.py test_pytest_plugin.py \
	diagnose/bench diagnose/reduce diagnose/repro diagnose/stress \
	replay/binding replay/test_golden.py replay/test_second_opinion.py replay/workers \
	store/log store/test_budget.py store/test_folder.py store/writers

# The tests marked `gpu`, and then optrace's timings on the GPU, in under ten minutes. The timings run even if a test fails.
test-gpu: find-gpu .venv-gpu/.ready
	@.venv-gpu/bin/python -c '$(EXIT_UNLESS_CUDA)' || { echo "PyTorch in .venv-gpu cannot use the GPU. $(GPU_HINT)"; exit 1; }
	timeout 450 .venv-gpu/bin/python -m pytest -m gpu -rfEs -n auto --maxprocesses 6 $(ARGS); status=$$?; \
	timeout 100 .venv-gpu/bin/python benchmarks/gpu.py && exit $$status

EXIT_UNLESS_CUDA = import sys, torch; sys.exit(not torch.cuda.is_available())
GPU_HINT = Nothing was tested. To use a Python that has a CUDA build of PyTorch: rm -rf .venv-gpu; make test-gpu PYTHON=...

find-gpu:
	@nvidia-smi -L 2>/dev/null || $(PYTHON) -c '$(EXIT_UNLESS_CUDA)' 2>/dev/null || { echo "There is no GPU here, so nothing was tested."; exit 1; }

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
.venv-oldest/.ready: WHAT = -e '.[test-core]' $(shell $(PYTHON) -c '$(PRINT_DEPENDENCIES)' | sed 's/>=/==/')
.venv-demo/.ready: WHAT = -e .
.venv-peers/.ready: WHAT = -e '.[test]' einops matplotlib openpyxl pandas psutil pytz pyyaml tensorboard
.venv-peers/.ready: ALSO = $(@D)/bin/python -m pip install --quiet --no-deps flashinfer-python mindstudio-probe

PRINT_DEPENDENCIES = import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")

# This environment also sees the packages of $(PYTHON), even if that is a virtual environment, and installs only the rest.
.venv-gpu/.ready: pyproject.toml
	$(PYTHON) -m venv --without-pip $(@D)
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), site.getusersitepackages(), sep="\n")' \
		> "$$(echo $(@D)/lib/python3*/site-packages)/borrowed.pth"
	$(@D)/bin/python -m pip install --quiet 'setuptools>=77'
	$(@D)/bin/python -m pip install --quiet --no-build-isolation -e '.[test-core,triton]'
	touch $@

%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(WHAT)
	$(ALSO)
	touch $@
