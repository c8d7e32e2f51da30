"""Options that several commands take."""

import torch

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}


def parse_dtype(name: str) -> torch.dtype:
    found = _DTYPES.get(name.strip().lower().removeprefix("torch."))
    if found is None:
        raise ValueError(f"--dtype is {name!r}; it must be float32, bfloat16 or float16.")
    return found


def parse_device(name: str | None) -> str:
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if len(present) > 1:
        present.append("cuda")
    if name is None:
        return present[-1]
    if name.lower() not in present:
        raise ValueError(f"--device is {name!r}; this machine has {', '.join(present)}.")
    return name.lower()
