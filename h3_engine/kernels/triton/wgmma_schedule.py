"""The adapter for Triton's compiler hook. It reorders the int8 loops that Triton generates for Hopper.

Triton gives each loop a spare buffer, so that one matmul can still run while the next tiles are requested. But it waits
for every matmul with an int32 accumulator, and the spare buffer stays idle. The passes here edit the TTGIR to use it. A
kernel that is compiled without them, or whose IR does not match, computes the same values more slowly.
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton.compiler.compiler import parse

from h3_engine.utils.fingerprints import compute_file_sha256

_SOURCE_DIGEST = compute_file_sha256(Path(__file__))
_VALUE = re.compile(r"%[\w.-]+")
_BARRIER_COUNT = re.compile(r"ttg\.local_alloc .*-> !ttg\.memdesc<(\d+)(?:x1)?xi64")
_INNERMOST_LOOP = re.compile(
    r"(?P<head>^(?P<indent> +)(?P<result>%\w+):\d+ = scf\.for .*\n)"
    r"(?P<body>(?:(?P=indent)  (?!.*scf\.for ).*\n)+)(?P<end>(?P=indent)\}.*\n)",
    re.MULTILINE,
)
_INT32_WAIT = re.compile(
    r"(%\w+):\d+ = ttng\.warp_group_dot_wait .*\{pendings = 0 : i32\} : (tensor<\w+xi32, #mma\d*>)"
)


def _overlap_matmuls(ir: str) -> str:
    """Leave a GEMM step in flight during the next iteration, as Triton does for float32. Wait after the loop."""
    loop = _INNERMOST_LOOP.search(ir)
    if not loop or not (wait := _INT32_WAIT.search(loop["body"])) or f"scf.yield {wait[1]}#0," not in loop["body"]:
        return ir
    accumulator, body = f"{loop['result']}#0", loop["body"].replace("pendings = 0", "pendings = 1")
    final_wait = f"%finished = ttng.warp_group_dot_wait {accumulator} {{pendings = 0 : i32}} : {wait[2]}\n"
    epilogue = ir[loop.end() :].replace(accumulator, "%finished")
    return ir[: loop.start("body")] + body + loop["end"] + final_wait + epilogue


def _hoist_loads(ir: str) -> str:
    """Request the next tiles at the start of each iteration instead of its end, so that they have longer to arrive."""

    def reorder_loop(loop: re.Match[str]) -> str:
        # An operation starts at the body's indentation, and includes the lines of its regions.
        operations = re.split(rf"^(?={loop['indent']}  [^ }}^])", loop["body"], flags=re.MULTILINE)
        hoisted: list[str] = []
        remaining: list[str] = []
        required_values: set[str] = set()
        for operation in reversed(operations):
            results = _VALUE.findall(operation.partition(" = ")[0]) if operation.lstrip().startswith("%") else []
            if re.search("ttng.(barrier_expect|async_tma_copy)", operation) or required_values.intersection(results):
                required_values.update(_VALUE.findall(operation))
                hoisted.insert(0, operation)
            else:
                remaining.insert(0, operation)
        if "pendings = 1" in loop["body"] or "warp_group_dot" in "".join(hoisted):
            return loop[0]
        return "".join([loop["head"], *hoisted, *remaining, loop["end"]])

    return _INNERMOST_LOOP.sub(reorder_loop, ir)


# The hook sees every kernel of the process, and the passes suit only these, so their names have a prefix.
_PASSES = {
    "_h3_gemm_kernel": _overlap_matmuls,
    "_h3_attend_kernel": _hoist_loads,
    "_h3_attend_cached_kernel": _hoist_loads,
}


def reschedule_kernel(ir: str) -> str:
    """Return the TTGIR `ir` after its kernel's pass, if it has one and multiplies with `wgmma` from spare buffers."""
    # Each buffer has a barrier. With a spare buffer, the loads before a loop and the one in it use each barrier once.
    has_spare_buffers = sum(map(int, _BARRIER_COUNT.findall(ir))) == ir.count("ttng.barrier_expect") > 0
    for name, run_pass in _PASSES.items():
        if f"tt.func public @{name}(" in ir and "ttng.warp_group_dot" in ir and has_spare_buffers:
            return run_pass(ir)
    return ir


def _reschedule_module(module: Any) -> Any:
    if (rescheduled := reschedule_kernel(ir := str(module))) == ir:
        return module
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(rescheduled)
        file.flush()
        return parse(file.name, "ttgir", module.context)


def _wrap_stages(_backend: Any = None, stages: dict[str, Callable[..., Any]] | None = None, *_: Any) -> tuple[str, str]:
    """From 3.7 on, Triton also calls the hook without arguments, for a key and a hash to cache kernels by."""
    if stages is not None:
        make_ttgir = stages["ttgir"]
        stages["ttgir"] = lambda *arguments: _reschedule_module(make_ttgir(*arguments))
    return _SOURCE_DIGEST, _SOURCE_DIGEST


def install_compiler_hook() -> None:
    """Triton has only one such hook, so one that the host program has set is kept."""
    triton.knobs.runtime.add_stages_inspection_hook = triton.knobs.runtime.add_stages_inspection_hook or _wrap_stages
