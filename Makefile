# make          build build/qvl            make test     lint, and test plain and under sanitizers
# make run      ask about a photo          make parity   compare with transformers (ARGS=--help)
# make clean    remove what was built      make bench    time qvl beside its peers (ARGS=--help)
# make demo     train a small model       make swift-check   compare labels and answers with ms-swift's
# make gpu-check   check and time everything on a GPU (ARGS=--help); gpu-bundle packs that for another machine
# make update-bench   time weight updates and sleeps (ARGS=--help)
# make speculation-bench   time speculative decoding on real weights (ARGS=--help)
# make quant-check ARGS="--llama-cpp DIR"   compare the loss of --quant with llama.cpp's
# make install-check   install with pip, from a wheel and from git, and run the examples
# make torch-check     give the Python package torch's tensors
# make verl-check VERL=DIR   run the scripts and scorers of a checkout of verl, with wandb and TensorBoard
# make trl-check       have TRL train through qvl.trl (ARGS=--help)
# Each installs what it needs. docs/testing.md has the details.

BUILD  ?= build
MODEL  ?= Qwen/Qwen3-VL-2B-Instruct
IMAGE  ?= $(BUILD)/sample.jpg
PROMPT ?= $(if $(IMAGE),Describe this photo in two sentences.,Why is the sky blue?)
PYTHON ?= python3

# Given a VENV, make uses it as it is. Otherwise it keeps .venv up to date with requirements/.
ifndef VENV
VENV := .venv
TEST_TOOLS := .venv/test.installed
REFERENCE_TOOLS := .venv/reference.installed
VERL_TOOLS := .venv/verl.installed
OPENVINO_TOOLS := .venv-openvino/installed
endif
RUN_PYTHON := PYTHONPATH=python:tests $(VENV)/bin/python

export CMAKE_GENERATOR ?= Ninja

# $(call compile,FOLDER,CMAKE OPTIONS)
compile = cmake -S . -B $1 --log-level=WARNING $2 && $(YIELD) cmake --build $1
# $(call run_ctest,FOLDER) and $(call run_pytest,FOLDER)
run_ctest = $(YIELD) ctest --test-dir $1 --output-on-failure --no-tests=error -j2
run_pytest = QVL_BUILD_DIR=$1 $(RUN_PYTHON) -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(SHARE) $(ARGS)

# `make test` runs its parts at once, and each build takes only its share of pytest's tests (tests/support/shares.py).
# Those come first, since they have deadlines, and the other parts fill the time in which they wait.
ifeq ($(MAKECMDGOALS),test)
MAKEFLAGS += --jobs --output-sync
unexport MAKEFLAGS
SHARE := --share
YIELD := nice
else
.NOTPARALLEL:
endif

.PHONY: all run test lint lint-sources lint-tidy test-libraries test-packages parity bench goldens clean
.PHONY: test-plain build-plain ctest-plain pytest-plain test-sanitized build-sanitized ctest-sanitized pytest-sanitized
.PHONY: demo update-bench install-check torch-check swift-check trl-check gpu-check gpu-bundle gpu-bundle-folder
.PHONY: quant-check verl-check speculation-bench

all:
	@scripts/install-packages build
	@$(call compile,$(BUILD))

# Status 3 means that the hub cannot give the model.
run: all
	@scripts/ask-sample $(BUILD) "$(MODEL)" "$(IMAGE)" "$(PROMPT)" $(origin MODEL) \
		|| { [ $$? = 3 ] && $(MAKE) --no-print-directory demo; }

demo: all
	@scripts/install-packages demo
	@PYTHONPATH=tests $(PYTHON) -m demo --qvl $(BUILD)/qvl --out $(BUILD)/demo $(ARGS)

test: lint test-plain test-sanitized
lint: lint-sources lint-tidy
test-plain: ctest-plain pytest-plain
test-sanitized: ctest-sanitized pytest-sanitized

lint-sources: test-packages $(TEST_TOOLS)
	find bench include src tests -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' \
		| xargs clang-format-22 --dry-run --Werror
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy

# It yields to all else: its many short jobs even out the end.
lint-tidy: build-plain
	nice -n 19 run-clang-tidy-22 -quiet -hide-progress -config-file .clang-tidy -p $(BUILD) >$(BUILD)/clang-tidy.log 2>&1 \
		|| { grep -v -e '^$$' -e 'warnings* generated' $(BUILD)/clang-tidy.log; exit 1; }

build-plain: test-packages
	$(call compile,$(BUILD),-DQVL_TESTS=ON)
	@grep -q cuda_kernels $(BUILD)/CMakeFiles/TargetDirectories.txt \
		|| echo "No CUDA toolkit is in use: nvcc has NOT compiled the kernels, and clang-tidy skips their host code."

ctest-plain: build-plain
	$(call run_ctest,$(BUILD))

pytest-plain: build-plain $(TEST_TOOLS)
	$(call run_pytest,$(BUILD))

build-sanitized: test-libraries
	$(call compile,$(BUILD)-sanitized,-DQVL_TESTS=ON -DQVL_SANITIZE=ON -DQVL_CUDA=STANDIN)

ctest-sanitized: build-sanitized
	$(call run_ctest,$(BUILD)-sanitized)

pytest-sanitized: build-sanitized test-packages $(TEST_TOOLS)
	$(call run_pytest,$(BUILD)-sanitized)

install-check: test-packages $(TEST_TOOLS)
	$(VENV)/bin/python -m pytest -q tests/python/pip_check.py $(ARGS)

torch-check: all $(REFERENCE_TOOLS)
	QVL_BUILD_DIR=$(BUILD) $(VENV)/bin/python -m pytest -q tests/python/torch_check.py $(ARGS)

verl-check: all $(VERL_TOOLS)
	VERL=$(VERL) QVL_BUILD_DIR=$(BUILD) $(VENV)/bin/python -m pytest -q tests/python/verl_check.py $(ARGS)

update-bench: build-plain $(TEST_TOOLS)
	$(RUN_PYTHON) -m bench.update --build $(BUILD) $(ARGS)

parity: all $(REFERENCE_TOOLS)
	$(RUN_PYTHON) -m parity --qvl $(BUILD)/qvl $(ARGS)

bench: all $(REFERENCE_TOOLS) $(OPENVINO_TOOLS)
	cmake --build $(BUILD) --target speed_limits
	$(RUN_PYTHON) -m bench --qvl $(BUILD)/qvl $(if $(OPENVINO_TOOLS),--openvino .venv-openvino) $(ARGS)

quant-check: all $(REFERENCE_TOOLS)
	$(RUN_PYTHON) -m parity.quantisation --qvl $(BUILD)/qvl $(ARGS)

trl-check: all $(REFERENCE_TOOLS)
	$(RUN_PYTHON) -m parity.trl_rollouts --qvl $(BUILD)/qvl $(ARGS)

speculation-bench: test-packages all $(TEST_TOOLS)
	$(RUN_PYTHON) -m bench.speculation --qvl $(BUILD)/qvl $(ARGS)

# ms-swift wants an older transformers than the reference, so it has an environment of its own.
swift-check: test-packages .venv-swift/installed
	$(call compile,$(BUILD),-DQVL_TESTS=ON) --target data_probe qvl qvl_shared
	PYTHONPATH=tests .venv-swift/bin/python -m parity.swift_labels --build $(BUILD) $(ARGS)
	PYTHONPATH=python:tests .venv-swift/bin/python -m parity.swift_answers --qvl $(BUILD)/qvl
	PYTHONPATH=python:tests .venv-swift/bin/python -m parity.swift_client --qvl $(BUILD)/qvl

.venv-%/installed: requirements/%.txt | test-packages
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r $<
	@touch $@

gpu-bundle-folder: test-packages
	$(call compile,$(BUILD),-DQVL_TESTS=ON) --target qvl check_ops engine_probe engine_bench
	@scripts/make-bundle $(BUILD)

gpu-bundle: gpu-bundle-folder
	tar -czf $(BUILD)/gpu-bundle.tar.gz -C $(BUILD) gpu-bundle

# Given a BUNDLE, which is an unpacked one's folder, nothing is built.
gpu-check: $(if $(BUNDLE),,gpu-bundle-folder)
	@PYTHON=$(PYTHON) $(or $(BUNDLE),$(BUILD)/gpu-bundle)/gpu-check --out $(BUILD)/gpu-check $(ARGS)

goldens: $(REFERENCE_TOOLS)
	$(RUN_PYTHON) -m parity.make_goldens

# In two steps, so that pip and a build can run beside the second.
test-libraries:
	@scripts/install-packages build test

test-packages: test-libraries
	@scripts/install-packages tools

.venv/%.installed: requirements/%.txt requirements/test.txt | test-libraries
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q --no-compile -r $<
	@touch $@

clean:
	rm -rf $(BUILD) $(BUILD)-sanitized
