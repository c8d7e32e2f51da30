"""Ten steps of training end in the same weights, bit for bit, on any mesh.

    python examples/same_run.py

trains in one process, on three data-parallel ranks, and on a 2 x 2 mesh, with other micro-batches
each time, and prints one digest. With --without it leaves out the block, and prints three. One run:

    torchrun --nproc-per-node 4 examples/same_run.py --mesh dp=2,cp=2
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnpin

MESHES = {"dp=1": 1, "dp=3": 3, "dp=2,cp=2": 4}
DOCUMENTS = 6  # in each step


def sentences(step):
    pairs = ((step + 2, 3 * index + 5) for index in range(DOCUMENTS))
    return [f"{a} times {b} is {a * b}." + " That is so." * (b % 4) for a, b in pairs]


def train(options):
    sizes = {name: int(n) for name, n in (part.split("=") for part in options.mesh.split(","))}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    replicas = sizes.get("dp", 1)
    replica = mesh.get_local_rank("dp") if "dp" in sizes else 0

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    attnpin.parallelize(attnpin.pin(model, attnpin.Policy(invariant=True)), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    for step in range(1, options.steps + 1):
        batch = tokenizer(sentences(step), padding=True, return_tensors="pt").to(device)
        # A token's weight is the same wherever it lands: one over the count of the whole step's.
        count = int(batch.attention_mask.sum()) - DOCUMENTS
        if options.without:  # FSDP2 then takes a mean over the replicas
            count /= replicas
        ids, real = (batch[name][replica::replicas] for name in ("input_ids", "attention_mask"))
        with contextlib.nullcontext() if options.without else attnpin.accumulating(model):
            for micro_batch in zip(ids.split(3), real.split(3), strict=True):
                (-attnpin.score(model, *micro_batch).sum() / count).backward()
        norm = attnpin.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        digest = attnpin.weights_digest(model)
        if distributed.get_rank() == 0:
            print(f"step {step:2}  norm {norm:<11.9g}  weights {digest}", flush=True)
    distributed.destroy_process_group()


def last_digest(mesh, ranks):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        *address,
    ]
    command = [*torchrun, __file__, *sys.argv[1:], "--mesh", mesh]
    log = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(f"{mesh}\n{log}", file=sys.stderr, flush=True)
    return log.split()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mesh", help="such as dp=2,cp=2, under torchrun")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--without", action="store_true", help="leave out the block")
    options = parser.parse_args()
    if options.mesh:
        train(options)
        return
    digests = {mesh: last_digest(mesh, ranks) for mesh, ranks in MESHES.items()}
    for digest in dict.fromkeys(digests.values()):
        print(digest, *(mesh for mesh in digests if digests[mesh] == digest), sep="  ")


if __name__ == "__main__":
    main()
