"""The tests' programs are tiny, so the frameworks spend their time in compiling them."""

from importlib.metadata import version

_XLA_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def quick_settings(framework):
    """For a job's environment. XLA aborts on a flag that it does not know."""
    if framework == "torch":
        return {"TORCH_DYNAMO_RUN_GC_AFTER_COMPILE": "0"}
    return {"XLA_FLAGS": _XLA_FLAGS} if version("jaxlib").startswith("0.10.") else {}
