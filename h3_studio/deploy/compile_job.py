"""`h3 compile --job`: builds the Space's package on a Hugging Face Job, which uses no ZeroGPU quota."""

import os

import huggingface_hub

from h3_engine.settings import RANDOM, Precision, Settings
from h3_studio.deploy.bundle import SPACE_TORCH_VERSION, collect_product_files
from h3_studio.deploy.hub_upload import check_repo_id, get_required_token, push_files, translate_deploy_errors

FLAVOR = "rtx-pro-6000"  # the GPU that ZeroGPU uses
IMAGE = (
    f"pytorch/pytorch:{SPACE_TORCH_VERSION}-cuda13.0-cudnn9-devel"  # AOTInductor needs a compiler and CUDA's headers
)
TIMEOUT = "1h"
FORWARDED_VARIABLES = ("H3_AOTI_REPO", "H3_AOTI_REPO_TYPE", "H3_AOTI_SHAPE")

# Values are passed as environment variables and arguments, never interpolated into the script.
SCRIPT = """\
set -eu
python -m pip install --quiet huggingface_hub
source="$(mktemp -d)"
hf download "$SOURCE_REPO" --repo-type dataset --revision "$SOURCE_REVISION" --local-dir "$source"
python -m pip install --quiet "$source"
h3 compile --upload "$@"
"""


def start_compile_job(settings: Settings, replace: bool = False) -> str:
    """Start the Job and return the URL of its log. The Job is billed to the token's user.

    A package is valid only for the code that built it, so the Job installs this code from a private dataset.
    """
    repo = os.environ.get("H3_AOTI_REPO", "").strip()
    check_repo_id("H3_AOTI_REPO", repo)
    token = get_required_token()
    files = collect_product_files()
    source_repo = f"{repo}-source"
    # fp32 is the default on a local machine without a GPU, but the Space defaults to int8.
    is_cpu_default = settings.quant == Precision.FP32 and not os.environ.get("H3_QUANT")
    precision = Precision.INT8 if is_cpu_default else settings.quant
    variables = {name: os.environ[name] for name in FORWARDED_VARIABLES if os.environ.get(name)}
    variables |= {"H3_MODEL_REPO": RANDOM, "H3_QUANT": precision, "PIP_BREAK_SYSTEM_PACKAGES": "1"}

    with translate_deploy_errors("start the Job", token):
        huggingface_hub.create_repo(source_repo, repo_type="dataset", private=True, exist_ok=True)
        variables |= {"SOURCE_REPO": source_repo, "SOURCE_REVISION": push_files(files, source_repo, "dataset")}
        return huggingface_hub.run_job(
            image=IMAGE,
            command=["bash", "-c", SCRIPT, "h3-compile", *(["--replace"] if replace else [])],
            env=variables,
            secrets={"HF_TOKEN": token},
            flavor=FLAVOR,
            timeout=TIMEOUT,
        ).url
