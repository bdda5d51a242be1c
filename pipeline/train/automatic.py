"""What each `auto` of the hardware and the micro-batch comes to. None of them changes what is learned."""

import math
import os
import shutil
import sysconfig
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from pipeline.console import say
from pipeline.exits import USER_ERROR
from pipeline.hardware import HardwareConfig, pick_dtype
from pipeline.ranks.group import Group
from pipeline.train.config import StepsConfig
from pipeline.train.cost import Cost, Execution, Memory, listed_gpu
from pipeline.train.schedule import Schedule

USABLE_MEMORY = 0.8  # the rest is for fragmentation, communication buffers and the estimate's error
REPLICATED_MEMORY = 0.45  # state beyond this share leaves DDP too little for a fast micro-batch
PASS_TOKENS = {"cuda": 2**17, "cpu": 2**11}  # larger passes are no faster
COMPILE_FLOPS = {"cuda": 2e16, "cpu": 1e14}  # shorter runs end sooner uncompiled
COMPILE_NEEDS = {"cuda": "Triton, gcc", "cpu": "g++"}


@dataclass(frozen=True)
class Machine:
    """What the choices depend on: measured by the ranks, or assumed by `plan`."""

    kind: str  # cpu or cuda
    ranks: int
    local_ranks: int
    memory: int  # for each rank
    dtype: torch.dtype
    can_compile: bool


def choose_together(
    cost: Cost, schedule: Schedule, train: StepsConfig, hardware: HardwareConfig, group: Group
) -> Execution:
    """Estimated from what the poorest rank has, so all ranks agree without a trial step."""
    device = group.device
    memory = min(group.gather(device_memory(device, group.local_size)))
    dtype = pick_dtype(hardware.precision, device)
    dtype = dtype if all(group.gather(dtype == torch.bfloat16)) else torch.float32
    machine = Machine(device.type, group.size, group.local_size, memory, dtype, all(group.gather(can_compile(device))))
    if not machine.can_compile and choose(cost, schedule, train, hardware, replace(machine, can_compile=True)).compiled:
        cause = f"torch.compile needs {COMPILE_NEEDS[device.type]} and Python's headers (python3-dev) on every node"
        if hardware.compile is True:
            raise group.end(f"error: {cause}. Install them, or set hardware.compile=false.", USER_ERROR)
        if group.is_lead:
            say(f"warning: {cause}. This run is slower without them.")
    return choose(cost, schedule, train, hardware, machine)


def choose(cost: Cost, schedule: Schedule, train: StepsConfig, hardware: HardwareConfig, machine: Machine) -> Execution:
    compiled = hardware.compile
    if compiled == "auto":
        compiled = machine.can_compile and cost.flops_per_token * schedule.tokens > COMPILE_FLOPS[machine.kind]
    memory = Memory(cost, schedule, machine.ranks, machine.kind == "cuda")
    options = {"ddp": 1, "hsdp": machine.local_ranks, "fsdp": machine.ranks}
    room = REPLICATED_MEMORY * machine.memory
    roomy = [shards for shards in options.values() if memory.state(shards, machine.dtype) < room]
    shards = min(roomy, default=machine.ranks) if hardware.strategy == "auto" else options[hardware.strategy]

    def fits(rows: int, recompute: bool) -> bool:
        needed = memory.peak(Execution(machine.dtype, shards, bool(compiled), recompute, rows))
        return needed < USABLE_MEMORY * machine.memory

    rank_rows = math.ceil(schedule.rows / machine.ranks)
    fewest = 1 if train.micro_batch == "auto" else min(train.micro_batch, rank_rows)
    recompute = hardware.activation_checkpointing
    if recompute == "auto":
        recompute = not fits(fewest, False)
    micro_batch = fewest
    if train.micro_batch == "auto":
        limit = min(rank_rows, PASS_TOKENS[machine.kind] // schedule.context)
        most = max((rows for rows in range(1, limit + 1) if fits(rows, recompute)), default=1)
        # Every pass has one shape, so pick a size that leaves the fewest filler rows.
        micro_batch = min(range(most, most // 2, -1), key=lambda rows: -rank_rows % rows)
    return Execution(machine.dtype, shards, compiled, recompute, micro_batch)


def device_memory(device: torch.device, sharers: int) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // (2 * sharers)


def can_compile(device: torch.device) -> bool:
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if device.type == "cpu":
        return has_headers and shutil.which(os.environ.get("CXX", "g++")) is not None
    from torch.utils._triton import has_triton

    return has_headers and has_triton() and shutil.which(os.environ.get("CC", "gcc")) is not None


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU divides by: the data sheet's figure for a known GPU in bf16, else the best rate of a large matmul."""
    listed = listed_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    if listed and dtype == torch.bfloat16:
        return listed.flops
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
