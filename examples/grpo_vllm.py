"""The run of grpo_lora.py, sampled in vLLM with top-p, and still exactly on-policy.

    pip install ".[trl,vllm]"    # in a clone
    python examples/grpo_vllm.py

With no GPU, vLLM runs on the CPU. Every step's importance ratio is exactly 1.
"""

import logging
import os

os.environ["ATTNPIN_VLLM"] = "1"  # before vLLM is imported, which importing TRL does
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

if __name__ == "__main__":
    logging.getLogger("vllm").setLevel(logging.ERROR)  # for what it logs while it is imported
    import grpo_lora

    grpo_lora.main(
        dtype="auto",  # the checkpoint's, which is what TRL gives a colocated engine
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=128,
        top_p=0.95,
        top_k=256,  # TRL wants a bound on the candidates that top-p keeps
    )
