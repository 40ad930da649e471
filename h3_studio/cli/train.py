"""h3 train"""

import argparse
from pathlib import Path

from h3_engine.distributed.env import get_rank
from h3_engine.utils.library_imports import configure_minimal_imports
from h3_engine.utils.progress import print_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("clips", metavar="CLIPS", type=Path, help="a directory of images and videos, with captions")
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIRECTORY",
        type=Path,
        required=True,
        help="for the LoRA, samples and losses; an existing run there is resumed",
    )
    parser.add_argument("--config", metavar="FILE", type=Path, help="a TOML file; the default trains a flow LoRA")
    parser.add_argument("--trigger", metavar="WORD", help="added to every caption, and used for files without one")
    parser.add_argument("--dry-run", action="store_true", help="validate the clips and the config; load no weights")


def run(args: argparse.Namespace) -> int:
    with configure_minimal_imports():
        from h3_engine.distributed.group import open_process_group
        from h3_engine.settings import read_settings
        from h3_train.run import prepare_run, run_training

    def log_on_first_rank(line: str) -> None:
        if get_rank() == 0:
            print_status(line)

    with open_process_group():
        job = prepare_run(args.clips, args.config, args.output, read_settings(), args.trigger)
        for note in job.notes:
            log_on_first_rank(note)
        config = job.config
        model = f"{job.checkpoint.name} at {job.settings.quant} on {job.settings.device}"
        num_clips = len(job.train_clips)
        log_on_first_rank(
            f"{config.objective}, rank {config.rank}: {config.steps} steps on {num_clips} clips, for {model}."
        )
        if not args.dry_run:
            lora_path = run_training(job, log_on_first_rank)
            log_on_first_rank(f"Use it with h3 {'stream' if config.is_causal else 'generate'} --lora.")
            print(lora_path)
    return 0
