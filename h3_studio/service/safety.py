"""Checks a request's prompts and images on the CPU, before any GPU time is reserved."""

import logging
import threading
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from h3_engine.errors import H3Error, InputError
from h3_engine.geometry import FPS
from h3_engine.plan.plans import ClipPlan, Plan
from h3_engine.settings import Settings
from h3_engine.utils.fingerprints import compute_file_sha256
from h3_studio.service.classifiers import Classifier, load_image_classifier, load_text_classifier

_MAX_TRUSTED_LATENTS = 10_000

logger = logging.getLogger(__name__)


class SafetyChecker:
    """Raises `InputError` for unsafe input, and `H3Error` for any input that it could not check.

    It is enabled on a Space and by H3_SAFETY=1, and otherwise accepts everything.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_enabled = settings.safety or bool(settings.space_id)
        self._lock = threading.Lock()  # a classifier uses every core, and tokenizers are not thread-safe
        self._trusted_latents_hashes = deque[str](maxlen=_MAX_TRUSTED_LATENTS)
        if self._is_enabled:
            try:
                _ = self._classifiers
            except Exception as error:
                _log_failure(error)

    @cached_property  # a failure is not cached, so each request retries until both classifiers have loaded
    def _classifiers(self) -> tuple[Classifier, Classifier]:
        settings = self._settings
        return load_text_classifier(settings.text_classifier), load_image_classifier(settings.image_classifier)

    def check_plan(self, plan: Plan) -> None:
        """Check every prompt and every image of the plan's conditions; of a video, one frame a second and the last."""
        if not self._is_enabled:
            return
        if plan.saved_latents is not None and not self._has_trusted_latents(plan):  # decoding them needs the GPU
            raise InputError("These latents were not made by this server and cannot be screened; use their mp4.")
        self._check_inputs(plan.labeled_prompts, plan.iter_images(stride=FPS))

    def check_prompt(self, prompt: str) -> None:
        if self._is_enabled:
            self._check_inputs([("The prompt", prompt)], ())

    def trust_latents(self, path: Path) -> None:
        """Accept the content of `path`, under any name, in later plans. It must be the result of a checked plan."""
        if self._is_enabled:
            self._trusted_latents_hashes.append(compute_file_sha256(path))

    def accepts_latents(self, path: Path) -> bool:
        return not self._is_enabled or compute_file_sha256(path) in self._trusted_latents_hashes

    def _has_trusted_latents(self, plan: Plan) -> bool:
        if not isinstance(plan, ClipPlan) or (path := plan.request.extend or plan.request.source) is None:
            return False
        return self.accepts_latents(Path(path))

    def _check_inputs(self, prompts: Iterable[tuple[str, str]], images: Iterable[tuple[str, np.ndarray]]) -> None:
        """Both arguments hold (label for the error message, input)."""
        try:
            with self._lock, torch.inference_mode():
                classify_text, classify_image = self._classifiers
                results = chain(
                    ((label, classify_text(prompt)) for label, prompt in prompts),
                    ((label, classify_image(image)) for label, image in images),
                )
                violation = next(((label, category) for label, category in results if category), None)
        except Exception as error:
            _log_failure(error)
            raise H3Error("The safety check is not available, so requests are refused; try again later.") from None
        if violation:
            label, category = violation
            raise InputError(f"{label} did not pass the safety check ({category}); change it and try again.")


def _log_failure(error: Exception) -> None:
    # Log only the type of a library's error: its message may contain a signed URL or the prompt.
    cause = str(error) if isinstance(error, H3Error) else type(error).__name__
    logger.error("The safety check failed (%s). Check H3_SAFETY_TEXT_MODEL and H3_SAFETY_PICTURE_MODEL.", cause)
