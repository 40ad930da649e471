"""Runs `h3 generate`. A request is planned and checked before the weights are loaded.

Under torchrun the ranks either generate one clip with sequence parallelism, or share a batch's lines. Rank 0 prints
all results.
"""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h3_core
from h3_core import H3Error, Plan, Progress, Request
from h3_engine.distributed.env import get_rank, get_world_size
from h3_engine.distributed.group import broadcast_object
from h3_engine.distributed.work_queue import handle_termination, run_work_queue
from h3_engine.output.input_dump import save_inputs
from h3_engine.output.placeholder import write_placeholder
from h3_engine.plan.plans import ClipPlan
from h3_engine.planning.clip import check_world_size
from h3_engine.planning.planner import plan_with_rewrite
from h3_engine.prompting import Rewrite
from h3_engine.schema.options import list_input_files, replace_input_files
from h3_engine.utils.progress import print_status
from h3_studio.cli.batch import BatchLine, FailedOutputs, group_dependent_lines, make_line_error
from h3_studio.cli.console import get_exit_code
from h3_studio.cli.results import Result, open_progress_line, print_result
from h3_studio.service.formatting import format_progress, serialize_estimate, serialize_report, serialize_rewrite
from h3_studio.workers.local import translate_device_errors

_ResultCallback = Callable[[Result], None]


@dataclass(frozen=True)
class _Job:
    plan: Plan
    rewrite: Rewrite | None
    output: Path | None  # None only in a dry run
    latents: Path | None


class _ClipRunner:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.settings = h3_core.read_settings()
        self.checkpoint = h3_core.open_checkpoint(self.settings)
        self._model: h3_core.Model | None = None

    def load_model(self) -> h3_core.Model:
        """Return the model, which is loaded by the first call."""
        if self._model is None:
            # Every rank reports progress, since any of them may get the store's lock and do the conversion.
            self._model = h3_core.load(self.settings, checkpoint=self.checkpoint, progress=print_status)
        return self._model

    def plan_job(self, request: Request, output: Path | None, latents: Path | None = None) -> _Job:
        if output is not None:
            h3_core.check_outputs(request, output, latents)
        weights_loaded = self._model is not None
        num_ranks = get_world_size() if self.args.batch is None else 1  # one rank runs each line of a batch
        rewrite = None
        if self.args.upsample:
            plan, rewrite = plan_with_rewrite(
                request, self.checkpoint, self.settings, weights_loaded=weights_loaded, num_ranks=num_ranks
            )
        else:
            plan = h3_core.plan(
                request, self.checkpoint, self.settings, weights_loaded=weights_loaded, num_ranks=num_ranks
            )
        return _Job(plan, rewrite, output, latents)

    def run_job(self, job: _Job, emit: _ResultCallback, **extra_fields: Any) -> None:
        """Emit each clip's report as soon as the clip is written. In a dry run, emit the estimate."""
        rewrite_fields = serialize_rewrite(job.rewrite) if job.rewrite else {}
        if self.args.dry_run or job.output is None:
            estimate = h3_core.estimate(job.plan, self.checkpoint, self.settings)
            emit(serialize_estimate(job.plan, self.checkpoint, self.settings, estimate) | extra_fields | rewrite_fields)
            return
        model = self.load_model()
        clip_paths = iter(h3_core.clip_paths(job.plan, job.output))
        # Closing the writer keeps the finished windows when an interrupt arrives in this loop's body.
        outputs = model.write(job.plan, model.run(job.plan), job.output, job.latents)
        with translate_device_errors(), open_progress_line() as progress_line, closing(outputs):
            for event in outputs:
                if isinstance(event, Progress):
                    progress_line.set_description_str(format_progress(event))
                    continue
                progress_line.clear()
                report = serialize_report(event, job.plan, None)
                emit(report | extra_fields | rewrite_fields | {"output": str(next(clip_paths))})
                if not self.args.json:  # variations share the prompts, but each JSON line must be self-contained
                    rewrite_fields = {}

    def run_job_on_all_ranks(self, job: _Job, emit: _ResultCallback) -> None:
        def load_on_first_rank() -> None:
            self.load_model()

        broadcast_object(load_on_first_rank)  # the other ranks wait while rank 0 converts the weights, if needed
        model = self.load_model()
        model.engine.sequence_parallel = True
        if get_rank() == 0:
            # torchrun sends SIGTERM when another rank has failed. Ignoring it lets the next collective fail instead,
            # so that the writer keeps the finished windows and leaves no partial file.
            with handle_termination(signal.SIG_IGN):
                self.run_job(job, emit, ranks=get_world_size())
        else:
            for _ in model.run(job.plan):
                pass


def run_request(request: Request, args: argparse.Namespace) -> int:
    runner, emit = _ClipRunner(args), partial(print_result, args, sys.stdout)

    def prepare_job() -> _Job:
        job = runner.plan_job(request, args.output, args.save_latents)
        check_world_size(runner.checkpoint, job.plan.transformer)
        if args.save_inputs is not None:
            save_inputs(job.plan, args.save_inputs)
        return job

    job = broadcast_object(prepare_job)  # all ranks need the same random seed, rewritten prompt and decoded inputs
    if get_world_size() > 1 and not args.dry_run:
        runner.run_job_on_all_ranks(job, emit)
    elif get_rank() == 0:
        runner.run_job(job, emit)
    return 0


class _Placeholders:
    """For a dry run: a blank clip in place of each output that a later line reads."""

    def __init__(self, lines: list[BatchLine | H3Error], stack: ExitStack) -> None:
        requests = (line.request for line in lines if isinstance(line, BatchLine))
        self._input_paths = {os.path.realpath(path) for request in requests for path in list_input_files(request)}
        self._stack = stack
        self._paths = dict[str, Path]()

    def add_outputs(self, line: BatchLine, plan: Plan) -> None:
        assert isinstance(plan, ClipPlan)
        for output in line.output_paths:
            if (real_path := os.path.realpath(output)) in self._input_paths:
                directory = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="h3-dry-run-"))
                self._paths[real_path] = Path(directory, output.name)
                write_placeholder(plan, self._paths[real_path])

    def replace_inputs(self, request: Request) -> Request:
        return replace_input_files(request, lambda path: self._paths.get(os.path.realpath(path), path))


def run_batch(local_lines: list[BatchLine | H3Error], args: argparse.Namespace) -> int:
    """Run every line, even after one has failed. Rank 0 returns 1 if a run failed, else 2 if a line was invalid."""
    lines, chains = broadcast_object(lambda: (local_lines, group_dependent_lines(local_lines)))
    runner = _ClipRunner(args)
    stdout = sys.stdout
    exit_codes = set[int]()
    # One rank runs a whole chain, so it knows the outcome of every line that its lines depend on.
    failed_outputs = FailedOutputs()
    stack = ExitStack()
    placeholders = _Placeholders(lines, stack)

    def make_failure(line: BatchLine, error: Exception) -> H3Error:
        failed_outputs.add_paths(line.output_paths, line.line_number)
        return make_line_error(error, args.batch, line.line_number)

    def process_line(index: int, emit: _ResultCallback) -> None:
        line = lines[index]
        if isinstance(line, H3Error):
            return emit(line)
        try:
            failed_outputs.check_inputs(line.request)
            job = runner.plan_job(placeholders.replace_inputs(line.request), line.output)
            if args.dry_run:
                placeholders.add_outputs(line, job.plan)
        except Exception as error:
            return emit(make_failure(line, error))
        if not args.dry_run:
            runner.load_model()  # outside the handlers: this failure would repeat on every line
        try:
            runner.run_job(job, emit, line=line.line_number)
        except Exception as error:  # even running out of memory fails only this line
            emit(make_failure(line, error))

    def report_result(result: Result) -> None:
        print_result(args, stdout, result)
        if isinstance(result, H3Error):
            exit_codes.add(get_exit_code(result))

    with stack:
        run_work_queue(chains, process_line, report_result)
    return min(exit_codes, default=0)
