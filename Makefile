# Everything builds in the release profile, so that libtorch's bindings are compiled only once.
CARGO_FLAGS := --release --locked
SETUP := python3 scripts/setup.py
# The real data sets that `test-data` and `bench` read. docs/contributing.md says what it holds.
DATA ?= ../shared/data

# Where `install` puts the programs.
PREFIX ?= $(HOME)/.local
PROGRAMS := epochflow epochflow-tools autoencoder classifier wide_and_deep river finetune gpt resnet

.PHONY: build setup demo install test test-release test-data test-cluster test-adoption test-manual fuzz lint bench
.NOTPARALLEL:

build: setup
	cargo build $(CARGO_FLAGS) --features all-formats

setup:
	@$(SETUP)

# It leaves out the formats that take minutes to build.
demo: setup
	cargo build $(CARGO_FLAGS) --bin autoencoder
	target/release/autoencoder -w 2 --epochs 10

# A shell leaves the ~ in PREFIX=~/x alone.
install: DIRECTORY = $(DESTDIR)$(patsubst ~/%,$(HOME)/%,$(PREFIX))/bin
install: build
	install -d "$(DIRECTORY)"
	install $(addprefix "$(or $(CARGO_TARGET_DIR),target)"/release/,$(PROGRAMS)) "$(DIRECTORY)"

test:
	@$(SETUP) --tools test
	cargo test $(CARGO_FLAGS) --workspace --all-features

# With the flags of `test`, so that cargo has nothing left to compile after that.
test-release: setup
	python3 scripts/releases.py cargo build $(CARGO_FLAGS) --workspace --all-features

test-data:
	@$(SETUP) --tools test models
	EPOCHFLOW_DATA="$(abspath $(DATA))" cargo test $(CARGO_FLAGS) --workspace --all-features --tests -- --ignored --test-threads 1 --nocapture

test-cluster: build
	@$(SETUP) --tools test
	.venv/bin/python scripts/chaos.py
	.venv/bin/python scripts/launchers.py

test-adoption: build
	@$(SETUP) --tools test models
	.venv/bin/python scripts/adoption.py

test-manual: build
	@$(SETUP) --tools test models
	.venv/bin/python scripts/manual.py --data "$(DATA)"

# The tests of `make test` whose names begin with fuzz_, on many more cases.
CASES ?= 100000
SEED ?= 1
fuzz: setup
	EPOCHFLOW_FUZZ_CASES=$(CASES) EPOCHFLOW_FUZZ_SEED=$(SEED) cargo test $(CARGO_FLAGS) --workspace --all-features --tests -- ::fuzz_ --nocapture

# Ruff's cache does not notice a new module that changes how another file's imports are sorted.
lint:
	@$(SETUP) --tools test lint
	cargo fmt --all --check
	.venv/bin/python -m ruff check --no-cache
	.venv/bin/python -m ruff format --check --no-cache
	.venv/bin/python -m mypy
	cargo clippy $(CARGO_FLAGS) --workspace --all-features --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc $(CARGO_FLAGS) --all-features --no-deps --lib

bench: build
	@$(SETUP) --tools test models bench --petastorm
	cargo build $(CARGO_FLAGS) --features all-formats --example bench_kernels --example bench_table --example bench_step --example bench_tokens --example bench_images --example bench_operators
	.venv/bin/python benches/loading.py --petastorm .venv-petastorm/bin/python
	.venv/bin/python benches/checkpoints.py --mnist "$(DATA)/mnist"
	.venv/bin/python benches/run.py --mnist "$(DATA)/mnist"
	target/release/examples/bench_kernels
	.venv/bin/python benches/models.py --data "$(DATA)"
	.venv/bin/python benches/steps.py
	.venv/bin/python benches/traffic.py
	.venv/bin/python benches/network.py --mnist "$(DATA)/mnist"
	.venv/bin/python benches/scaling.py
	.venv/bin/python benches/sharding.py
	.venv/bin/python benches/flat.py --mnist "$(DATA)/mnist"
	.venv/bin/python benches/workloads.py
	.venv/bin/python benches/fine_tuning.py --banking77 "$(DATA)/banking77"
	.venv/bin/python benches/text.py --data "$(DATA)"
	.venv/bin/python benches/images.py
	.venv/bin/python benches/operators.py --mnist "$(DATA)/mnist"
	.venv/bin/python benches/growth.py
