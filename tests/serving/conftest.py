"""These tests need vLLM, and so an environment of their own: `make test-vllm`."""

import contextlib
import gc
import os

import pytest

import tiny_models

os.environ["VLLM_NO_USAGE_STATS"] = "1"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family, **changes)` is the folder of a tiny model with random weights."""
    return lambda family, **changes: tiny_models.save(
        tmp_path_factory.mktemp(family), family, **changes
    )


@pytest.fixture(scope="session")
def engine():
    """`with engine(folder, **options) as llm`, in this process: a new one takes half a minute."""

    @contextlib.contextmanager
    def start(model, **options):
        from vllm import LLM
        from vllm.distributed import cleanup_dist_env_and_memory
        from vllm.model_executor.models import registry

        defaults = {"kv_cache_memory_bytes": 16 << 20, "block_size": 32, "max_num_seqs": 8}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
            # vLLM collects ten times in an engine's life, which would be most of a test's time.
            patch.setattr(gc, "collect", lambda *_: 0)
            # And it starts a process to look at each architecture that its cache does not know.
            patch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
            llm = None
            try:
                yield (llm := LLM(str(model), **defaults | options))
            finally:
                if llm is not None:
                    # Or it would, when collected, tear down the next engine's groups.
                    llm.llm_engine.engine_core.shutdown()
                cleanup_dist_env_and_memory()
        gc.collect()

    return start
