# The GPU kernels: their tests without a GPU, and the check on a machine that has one.

.PHONY: test-gpu-kernels peak bench-gpu-code gpu-wheels gpu-check gpu-long gpu-rehearsal

UV ?= .venv/bin/uv
JAX_011 = .venv-jax011
JAX_012 = .venv-jax012
GPU_TESTS = tests/backends/gpu tests/pallas tests/backends/test_backends.py
# The rest of tests/dispatch needs Flax or Orbax. flax.nnx does not import with jax 0.12.
MESH_TESTS = tests/dispatch/test_sharding.py tests/dispatch/test_cuts.py tests/dispatch/test_reuse.py

# PYENV_VERSION lets pyenv's python3.12 start, and means nothing without pyenv.
define light_environment
	PYENV_VERSION=3.12 $(UV) venv --quiet --clear --python 3.12 $(@D)
	$(UV) pip install --quiet --python $(@D) --requirements pyproject.toml chex pytest pytest-xdist $(1)
	touch $@
endef

$(JAX_011)/ready: pyproject.toml gpu.mk | $(UV)
	$(call light_environment,--extra triton jax==0.11.2 jax-cuda13-plugin==0.11.2)

$(JAX_012)/ready: pyproject.toml gpu.mk | $(UV)
	$(call light_environment,'jax==0.12.*')

# The shared suite takes the GPU back ends on jax 0.11, and the CPU kernel on 0.12.
test-gpu-kernels: $(JAX_011)/ready $(JAX_012)/ready
	JAX_PLATFORMS=cpu $(JAX_011)/bin/python -m pytest -q -rs -n 2 --dist worksteal $(GPU_TESTS) \
		tests/backward/test_memory.py -k 'not (test_backends and cpu) and (not test_memory or on_a_gpu) and not a_failed_trial'
	JAX_PLATFORMS=cpu $(JAX_012)/bin/python -m pytest -q -rs -n 2 --dist worksteal $(GPU_TESTS) tests/transforms/test_memory.py \
		tests/backward/test_results.py -k 'not (test_backends and pallas) and (not test_results or scanned_model) and not a_failed_trial'
	JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=8 $(JAX_012)/bin/python -m pytest -q -rs -n 2 --dist worksteal $(MESH_TESTS) \
		-k 'not (second_process or other_rules)'

peak: $(JAX_011)/ready
	JAX_PLATFORMS=cpu $(JAX_011)/bin/python -m benchmarks.peak $(PEAK_ARGS)

bench-gpu-code: $(JAX_011)/ready
	JAX_PLATFORMS=cpu $(JAX_011)/bin/python -m benchmarks.gpu_code

GPU_PYTHON ?= python3
GPU_PLATFORM ?= gpu
GPU_WHEELS ?= build/gpu-wheels
GPU_LOGS ?= build/gpu-logs
GPU_WORKERS ?= 8
GPU_TEST_SECONDS ?= 400
GPU_TORCH_TESTS ?= tests/torch -k 'not torch or cuda or several_devices or torchs_stream or trainer'
COMMA = ,
GPU_SITE = build/gpu-site
GPU_RUN = PYTHONPATH=$(GPU_SITE) PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false

# The peers, jax-triton and Optax, to carry to a GPU machine that has no network.
gpu-wheels:
	python3 -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 --dest $(GPU_WHEELS) \
		--platform manylinux_2_24_x86_64 --platform manylinux_2_28_x86_64 \
		bitsandbytes==0.51.0 torchao==0.18.0 flashoptim==0.1.4 jax-triton==0.3.1 optax==0.2.9

# Runs the command $(2), keeps all that it prints in $(1).log, and shows the last $(3) lines.
logged = ($(GPU_RUN) $(2) > $(GPU_LOGS)/$(1).log 2>&1; status=$$?; tail -n $(3) $(GPU_LOGS)/$(1).log; exit $$status)

# Each part runs even if another fails, since time on a GPU is dear. Only the timings have the GPU to themselves.
gpu-check:
	mkdir -p $(GPU_LOGS)
	$(if $(wildcard $(GPU_WHEELS)/*.whl),$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-compile \
		--upgrade --target $(GPU_SITE) $(GPU_WHEELS)/*.whl)
	@$(call logged,versions,$(GPU_PYTHON) -m benchmarks.gpu_versions $(GPU_PLATFORM),20)
	@$(call logged,demo,make demo DEMO_PYTHON=$(GPU_PYTHON) DEMO_ARGS='--plot $(GPU_LOGS)/demo.png $(DEMO_ARGS)',8) & \
	$(call logged,tests,timeout --signal INT --kill-after 10 $(GPU_TEST_SECONDS) $(GPU_PYTHON) -m pytest -q \
		-n $(GPU_WORKERS) --dist worksteal --durations 20 $(GPU_TESTS) $(GPU_TORCH_TESTS),12); tests=$$?; \
	wait $$!; demo=$$?; \
	$(call logged,timings,$(GPU_PYTHON) -m benchmarks.gpu $(GPU_BENCH_ARGS),120) && exit $$((tests + demo))

# A 7B model within 23 GiB, and then a long run of a small one. gpu-check installs the peers for it.
gpu-long:
	mkdir -p $(GPU_LOGS)
	@$(call logged,capped,$(GPU_PYTHON) -m benchmarks.whole_step --models 7B --cap 23 \
		--ways 'step_in_backward$(COMMA) 4 bits$(COMMA) clipped',3)
	@$(call logged,ordinary,$(GPU_PYTHON) -m benchmarks.whole_step --models 7B --ways 'step$(COMMA) 4 bits$(COMMA) clipped',3)
	@$(call logged,training,$(GPU_PYTHON) -m benchmarks.gpu_training,14)

# gpu-check on the CPU and on tiny arrays, with Triton's interpreter in place of the card. FlashOptim needs a real one.
gpu-rehearsal: .venv/dev-ready gpu-wheels
	JAX_PLATFORMS=cpu $(MAKE) gpu-check GPU_PLATFORM=cpu GPU_WORKERS=2 GPU_TEST_SECONDS=900 GPU_PYTHON=$(BIN)/python \
		DEMO_ARGS='--steps 10' GPU_TESTS=tests/pallas/test_trial.py GPU_TORCH_TESTS='tests/torch/test_tr*.py' \
		GPU_BENCH_ARGS='--tiny --seconds 900 --models llama-7b small --only torch lowbit-torch optax default xla bitsandbytes torchao'
