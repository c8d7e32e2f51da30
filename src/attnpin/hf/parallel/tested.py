"""The model types whose own plan has been seen to give one process's bits."""

_NAMES = """
    deepseek_v3 gemma2 gemma3_text gpt_oss llama mistral qwen2 qwen3 qwen3_moe
"""
SPLIT_HEADS = frozenset(_NAMES.split())
