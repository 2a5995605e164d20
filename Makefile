# `make help` lists the targets.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
MAKEFLAGS += --no-print-directory
.DEFAULT_GOAL := help
.NOTPARALLEL:

TARGET := $(or $(CARGO_TARGET_DIR),target)
TOOL := e2e/scripts/tool
# Every stage selects the whole workspace, so that all share one set of features and nothing is built twice.
CARGO_TEST := cargo test --workspace --locked --no-fail-fast
CHECKS := check-format check-scripts check-clients check-chart check-clippy
TESTS := test-crates test-sim test-brokers test-clients test-plans test-kube
SOAKS := soak-kube soak-kafkas soak-brokers
SOAK_SECONDS := 1800
FUZZ_SECONDS := 600
SEEDS := 20
SIM_MINUTES := 60
# An error names its cause, and a backtrace of the async runtime would bury that.
export RUST_LIB_BACKTRACE ?= 0

.PHONY: help demo down dist platforms test check tools build soak bench fuzz seeds mutants $(CHECKS) $(TESTS) $(SOAKS)

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# Only the command line names a cluster: CONTEXT may be in the environment for another purpose.
NAMED := $(if $(filter command line,$(origin CONTEXT)),$(CONTEXT))
export EVENKEEL_BINARIES := $(if $(BINARIES),$(abspath $(BINARIES)))
export EVENKEEL_ARCHIVE := $(ARCHIVE)

demo: ## Show a move, a new broker and healing on a local Kubernetes, or on yours (CONTEXT=NAME IMAGE=REPOSITORY)
	@e2e/demo/$(if $(NAMED),context,local)

down: ## Remove the local Kubernetes, or the demo from yours (CONTEXT=NAME)
ifneq ($(NAMED),)
	@e2e/demo/context down
else
	@e2e/kube/local-kube down
	@EVENKEEL_KUBE=evenkeel-test e2e/kube/local-kube down
endif

dist: ## Make the image archive, the chart, one manifest and the plugin, in dist/ (IMAGE=REPOSITORY, URL=)
	@e2e/scripts/dist

# The simulation runs in virtual time, so it can take the cores while other tests wait.
test: ## Run the checks and tests, installing what is missing
	@e2e/scripts/stages tools build -- $(CHECKS) $(TESTS:test-sim=+test-sim)

check: ## Run only the formatters and linters
	@e2e/scripts/stages -- $(CHECKS)

soak: ## Run the long tests, for about an hour
	@e2e/scripts/stages tools build -- $(SOAKS)

bench: ## Compare with Apache Kafka on a release build (BENCH='NAME FLAGS' for another)
	cargo build --workspace --locked --release --bin evenkeel-broker --bin evenkeel-bench
	@e2e/scripts/bench $(BENCH)

fuzz: ## Fuzz each parser (FUZZ_SECONDS=600, ONLY=TARGET for one)
	@e2e/scripts/fuzz $(FUZZ_SECONDS) $(ONLY)

seeds: ## Run new seeds of the simulation, optimised (SIM_MINUTES=60)
	cargo build --workspace --locked --bin evenkeel-sim --profile sim
	$(TARGET)/sim/evenkeel-sim seeds --keep-going --minutes $(SIM_MINUTES) --first $$(date +%s)000

mutants: ## Take each safety rule out in turn, and see the simulation notice (SEEDS=, ONLY=REGEX)
	@e2e/scripts/mutants $(SEEDS) '$(ONLY)'

platforms: ## Type-check the plugin for macOS and Windows, and see the broker refuse them
	@e2e/scripts/platforms

tools: ## Install the programs and clients that the tests use
	@for name in compiler shellcheck helm prometheus promtool kubectl network disks strace kcat minio kafka mirror msk-iam plug-in key-tools java python go node; do $(TOOL) $$name; done

build: ## Build every program and test, and the last release to upgrade from
	cargo build --workspace --locked --all-targets
	@$(TOOL) release >/dev/null || (($$? == 3))

check-format: ## rustfmt
	@$(TOOL) rust-lints >/dev/null
	cargo fmt --all --check
	rustfmt --check --edition 2024 e2e/fuzz/src/lib.rs e2e/fuzz/targets/*.rs

check-clippy: ## clippy, with warnings as errors
	@$(TOOL) rust-lints >/dev/null
	cargo clippy --workspace --locked --all-targets -- -D warnings

check-scripts: ## shellcheck
	grep -rlE '^#( shellcheck shell=|!/usr/bin/env )bash' .ci e2e | xargs "$$($(TOOL) shellcheck)/bin/shellcheck" -x

check-clients: ## ruff, mypy, go vet, gofmt and node's syntax check, on the client programs
	@e2e/scripts/check-clients

check-chart: ## helm lint, and promtool on the alerts and the dashboard
	@e2e/scripts/check-chart

test-crates: build ## Each crate's own tests
	$(CARGO_TEST) --lib --bins --test fuzzed $$(e2e/scripts/crate-tests)

test-sim: ## The simulation: its scenarios, SEEDS=20 fixed seeds, and as many that follow from the commit
	cargo build --workspace --locked --bin evenkeel-sim
	$(TARGET)/debug/evenkeel-sim scenarios
	$(TARGET)/debug/evenkeel-sim seeds --count $(SEEDS)
	$(TARGET)/debug/evenkeel-sim seeds --count $(SEEDS) --first $$((0x$$(git rev-parse --short=12 HEAD 2>/dev/null || echo $(SEEDS))))

test-brokers: build ## Broker processes, through the raw protocol (ONLY=FILTER, as for the next three)
	$(CARGO_TEST) --test brokers $(ONLY)

test-clients: build ## Stock clients and Kafka's tools
	$(CARGO_TEST) --test clients $(ONLY)

test-plans: build ## Plans, on Evenkeel and on Apache Kafka
	$(CARGO_TEST) --test plans $(ONLY)

test-kube: build ## The chart and the operator, on a Kubernetes made for the run (ARCHIVE=FILE for an image of make dist)
	e2e/scripts/test-kube short $(CARGO_TEST)

soak-kube: build ## The Kubernetes tests that stop nodes, upgrade, or wait for minutes
	e2e/scripts/test-kube long $(CARGO_TEST)

soak-kafkas: build ## The plans on older releases of Apache Kafka
	for kafka in 2.8-zookeeper 3.9-zookeeper 3.9-kraft; do \
	  EVENKEEL_KAFKA=$$kafka EVENKEEL_AGAINST_KAFKA=1 $(CARGO_TEST) --test plans -- \
	    on_apache_kafka plugin:: streams::; done

soak-brokers: build ## Break five brokers at random under stock clients (SOAK_SECONDS=1800, SEED=)
	$(TARGET)/debug/evenkeel-bench soak --seconds $(SOAK_SECONDS) $(if $(SEED),--seed $(SEED))
