"""Rewrites and checks all prompts of a request. Its plan supplies the labels and each window's length."""

from dataclasses import dataclass, replace

from h3_engine.errors import H3Error
from h3_engine.geometry import FPS
from h3_engine.plan.plans import PlanSummary, ShotSpec
from h3_engine.prompting.builder import build
from h3_engine.prompting.checker import check
from h3_engine.prompting.dialogue import SpeakerTracker
from h3_engine.prompting.llm_client import request_rewrite
from h3_engine.prompting.template import Scene
from h3_engine.schema.request import Request, StreamRequest
from h3_engine.settings import Settings

BUILDER = "builder"


@dataclass(frozen=True)
class Rewrite:
    request: Request | StreamRequest  # with the new prompts; it must be planned again
    by: str  # BUILDER, or the chat model's name
    warnings: tuple[str, ...] = ()

    @property
    def window_prompts(self) -> tuple[str, ...]:
        """The rewritten prompts of the later windows. A stream has none."""
        return self.request.window_prompts if isinstance(self.request, Request) else ()

    @property
    def shot_prompts(self) -> tuple[str, ...]:
        return tuple(shot.prompt for shot in self.request.storyboard) if isinstance(self.request, Request) else ()


def rewrite(plan: PlanSummary, settings: Settings) -> Rewrite:
    """Rewrite with the chat model, if one is set. If it fails on any prompt, the builder rewrites all of them."""
    prompts = _get_window_prompts(plan)
    rewritten_by = BUILDER
    warnings = []
    if settings.rewrite_model:
        scenes = dict(reversed(prompts))  # a prompt that spans several windows is sent once, with its first scene
        try:
            responses = {text: request_rewrite(text, scene, settings) for text, scene in scenes.items()}
        except H3Error as error:
            warnings.append(f"The chat model failed ({error}), so the builder rewrote the prompt.")
        else:
            prompts, rewritten_by = [(responses[text], scene) for text, scene in prompts], settings.rewrite_model
    # The builder also runs on the chat model's output, to add the keyframe sentence and any missing section.
    speakers = SpeakerTracker.from_prompts(text for text, _ in prompts)
    first, *later = (build(text, scene, speakers) for text, scene in prompts)
    request = replace(plan.request, prompt=first)
    if isinstance(request, Request) and request.storyboard:  # each shot's prompt now includes the shared one
        shots = (replace(shot, prompt=text) for shot, text in zip(request.storyboard, (first, *later), strict=True))
        request = replace(request, prompt="", storyboard=tuple(shots))
    elif isinstance(request, Request):
        request = replace(request, window_prompts=tuple(later))
    return Rewrite(request, rewritten_by, tuple(warnings))


def prompt_notes(plan: PlanSummary) -> tuple[str, ...]:
    """Return the checker's notes on every window's prompt. A note that several windows share is listed once."""
    prompts, notes = _get_window_prompts(plan), dict[str, str]()
    noun = "Shot" if plan.shots else "Window"
    for number, (text, scene) in enumerate(prompts, 1):
        for note in check(text, scene):
            notes.setdefault(note, f"{noun} {number}: {note}" if len(prompts) > 1 else note)
    return tuple(notes.values())


def _get_window_prompts(plan: PlanSummary) -> list[tuple[str, Scene]]:
    """Return (prompt, scene) for each window or shot, or one pair for a stream."""
    request = plan.request
    if isinstance(request, StreamRequest):
        return [(request.prompt, Scene(plan.output.num_frames / FPS))]
    if plan.shots:
        return [(shot.request.prompt, _get_shot_scene(plan, shot)) for shot in plan.shots]
    texts = (request.prompt, *request.window_prompts)
    labels = tuple(label for reference_labels in plan.reference_labels for label in reference_labels)
    prompts = []
    for index, workload in enumerate(plan.workloads[: plan.num_windows]):
        # The text encoder sees the references or, without any, the first and the last frame in their windows.
        has_first_frame = not labels and request.first_frame is not None and index == 0
        has_last_frame = not labels and request.last_frame is not None and index == plan.num_windows - 1
        scene = Scene(workload.num_frames / FPS, labels, has_first_frame, has_last_frame)
        prompts.append((texts[min(index, len(texts) - 1)], scene))
    return prompts


def _get_shot_scene(plan: PlanSummary, shot: ShotSpec) -> Scene:
    labels = tuple(label for reference_labels in shot.reference_labels for label in reference_labels)
    keyframes = (not labels and path is not None for path in (shot.request.first_frame, shot.request.last_frame))
    return Scene(plan.workloads[shot.task_range.start].num_frames / FPS, labels, *keyframes)
