"""`h3 convert`: converts the checkpoint into a store, and optionally publishes it."""

import argparse
from itertools import chain

from h3_engine.errors import InputError
from h3_engine.schema.serialization import parse_lora
from h3_engine.settings import read_settings
from h3_engine.utils.library_imports import configure_minimal_imports
from h3_engine.utils.progress import print_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--push", metavar="REPO", help="publish the store, so that later starts download only that")
    parser.add_argument("--public", action="store_true", help="allow the repo of --push to be public")
    parser.add_argument(
        "--fold-for",
        metavar="LORA",
        action="append",
        default=[],
        help="also store the AdaLN fold that a LoRA of the time embedder needs; a file or a Hub id (repeat)",
    )
    parser.add_argument(
        "--merge",
        metavar="LORA[:SCALE]",
        action="append",
        default=[],
        help="write a separate store with this LoRA merged into its weights; a file or a Hub id (repeat)",
    )


def run(args: argparse.Namespace) -> int:
    if args.public and args.push is None:
        raise InputError("--public applies to the published store; add --push REPO.")
    loras = [parse_lora(text) for text in args.merge]
    with configure_minimal_imports():
        from h3_engine.planning.presets import get_required_folds
        from h3_engine.weights.conversion.converter import convert_checkpoint
        from h3_engine.weights.conversion.lora_merge import read_lora_merge
        from h3_engine.weights.deferral import get_unrequested_components
        from h3_engine.weights.lora_folds import read_fold_requests
        from h3_engine.weights.publish import prepare_repo, push_store
        from h3_engine.weights.source import open_checkpoint

    settings = read_settings()
    checkpoint = open_checkpoint(settings)
    merge = read_lora_merge(loras, checkpoint, settings)
    folds_by_lora = [read_fold_requests(source, checkpoint, settings) for source in args.fold_for]
    if args.push is not None:
        prepare_repo(args.push, private=not args.public, has_merged_loras=bool(loras or checkpoint.merged))
    # Do not omit a transformer that is the only target of a --merge or --fold-for LoRA.
    lora_targets = [entry.transformers for entry in merge.manifest_entries]
    lora_targets += [tuple(fold.component for fold in folds) for folds in folds_by_lora]
    omitted = [name for name in get_unrequested_components(checkpoint, settings) if (name,) not in lora_targets]
    folds = [*get_required_folds(checkpoint, settings, omitted), *chain.from_iterable(folds_by_lora)]
    store = convert_checkpoint(checkpoint, settings, print_status, folds, merge, omitted)
    print(store if args.push is None else push_store(store, args.push, private=not args.public))
    if loras:
        print_status("To use the merged store, set H3_MODEL_REPO to the line above.")
    return 0
