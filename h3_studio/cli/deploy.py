"""`h3 deploy`: creates or updates a Space."""

import argparse
import os
import re
import sys

from h3_engine.errors import InputError
from h3_engine.settings import LICENSE_URL
from h3_studio.deploy.bundle import collect_product_files
from h3_studio.deploy.hub_upload import check_repo_id
from h3_studio.deploy.space import ZERO_GPU_HARDWARE, SpaceConfig, deploy_space

LICENSE_NOTICE = f"""\
A public Space offers MiniMax H3 to everyone. As others quote its licence, it
  - grants no rights in the EU, the UK, South Korea or the USA without MiniMax's permission;
  - asks a host to bind users to its terms of use, to keep safeguards, and to take and act on reports of abuse.
This Space does not block visitors by country. Read the licence first:
{LICENSE_URL}"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("space", metavar="OWNER/NAME")
    visibility = parser.add_mutually_exclusive_group()
    visibility.add_argument("--public", action="store_true", help="show the licence notice, ask, and make it public")
    visibility.add_argument("--private", action="store_true", help="make it private; a new Space is by default")
    parser.add_argument("--yes", action="store_true", help="confirm the licence notice without being asked")
    parser.add_argument("--hardware", help=f"default: {ZERO_GPU_HARDWARE} (ZeroGPU) for a new Space, else unchanged")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="a variable, which visitors can read (repeat)"
    )
    parser.add_argument(
        "--secret", action="append", default=[], metavar="NAME[=FROM]", help="a secret from the environment (repeat)"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the files and send nothing")


def run(args: argparse.Namespace) -> int:
    check_repo_id("The Space", args.space)
    variables, secrets = dict(map(_parse_variable, args.set)), dict(map(_read_secret, args.secret))
    if duplicates := variables.keys() & secrets.keys():
        raise InputError(f"{min(duplicates)} is both a variable and a secret, which stops a Space; choose one.")
    files = collect_product_files()
    if args.dry_run:
        print("\n".join(files))
        return 0

    def confirm_public(was_public: bool) -> None:
        print(LICENSE_NOTICE, file=sys.stderr)
        if not (was_public or args.yes or _ask_confirmation()):
            raise InputError("Nothing was deployed; add --yes to confirm the notice, or leave out --public.")

    public = args.public if args.public or args.private else None
    url, is_public = deploy_space(
        SpaceConfig(args.space, public, args.hardware, variables, secrets), files, confirm_public
    )
    print(f"Deployed {len(files)} files, {'public' if is_public else 'private'}: {url}")
    if "H3_AOTI_REPO" in variables and "HF_TOKEN" not in secrets:
        print("If the packages' repo is private, the Space needs a token to read it: --secret HF_TOKEN.")
    return 0


def _ask_confirmation() -> bool:
    return sys.stdin.isatty() and input("Make the Space public? [y/N] ").strip().lower() in ("y", "yes")


def _parse_variable(text: str) -> tuple[str, str]:
    """Parse NAME=VALUE. No error message quotes `text`, which may be a token that was passed by mistake."""
    if not (match := re.fullmatch(r"([A-Za-z]\w*)=(.*)", text)):
        raise InputError("--set takes NAME=VALUE, such as H3_QUANT=int8.")
    if match[1].endswith(("_TOKEN", "_SECRET")) or match[2].startswith("hf_"):
        raise InputError(f"Visitors can read a Space's variables; pass {match[1]} with --secret.")
    return match[1], match[2]


def _read_secret(text: str) -> tuple[str, str]:
    """Read NAME[=FROM] from the environment, which keeps the value out of the shell history and the process list."""
    match = re.fullmatch(r"([A-Z][A-Z0-9_]*)(?:=([A-Z][A-Z0-9_]*))?", text)
    if not match or not (value := os.environ.get(match[2] or match[1])):
        raise InputError("--secret takes NAME or NAME=FROM, where the last is an environment variable that is set.")
    return match[1], value
