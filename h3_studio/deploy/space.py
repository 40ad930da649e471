"""Creates or updates a Space."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import huggingface_hub

from h3_studio.deploy.hub_upload import get_required_token, push_files, translate_deploy_errors

if TYPE_CHECKING:
    from huggingface_hub import SpaceHardware

ZERO_GPU_HARDWARE = "zero-a10g"  # the Hub's name for ZeroGPU, regardless of the actual GPU


@dataclass(frozen=True)
class SpaceConfig:
    repo: str
    public: bool | None  # None keeps the current visibility; a new Space is private
    hardware: str | None  # None keeps the current hardware; a new Space gets ZeroGPU
    variables: Mapping[str, str]
    secrets: Mapping[str, str] = field(repr=False)


def deploy_space(
    config: SpaceConfig, files: dict[str, bytes], confirm_public: Callable[[bool], None]
) -> tuple[str, bool]:
    """Upload `files` and apply `config`. Return the Space's URL and whether it is public.

    If the Space will be public, `confirm_public(was_public)` is called before any change, and may raise to abort.
    """
    repo = config.repo
    hardware = cast("SpaceHardware", config.hardware or ZERO_GPU_HARDWARE)  # the Hub may know newer names than the enum
    with translate_deploy_errors(f"deploy {repo}", get_required_token(), *config.secrets.values()):
        exists = huggingface_hub.repo_exists(repo, repo_type="space")
        was_public = exists and not huggingface_hub.space_info(repo).private
        is_public = was_public if config.public is None else config.public
        if is_public:
            confirm_public(was_public)

        if not exists:
            huggingface_hub.create_repo(
                repo, repo_type="space", private=True, space_sdk="gradio", space_hardware=hardware
            )
        elif config.hardware:
            huggingface_hub.request_space_hardware(repo, hardware)
        if was_public and not is_public:
            huggingface_hub.update_repo_settings(repo, repo_type="space", private=True)
        for name, value in config.variables.items():
            huggingface_hub.add_space_variable(repo, name, value)
        for name, value in config.secrets.items():
            huggingface_hub.add_space_secret(repo, name, value)
        push_files(files, repo, "space")
        if is_public and not was_public:  # last, so that a failed deployment stays private
            huggingface_hub.update_repo_settings(repo, repo_type="space", private=False)
    return f"{huggingface_hub.constants.ENDPOINT}/spaces/{repo}", is_public
