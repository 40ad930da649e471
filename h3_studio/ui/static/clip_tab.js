// The Generate tab.
import {
  getControlId,
  renderButton,
  renderError,
  renderFields,
  renderFileControl,
  renderHint,
  renderRadioGroup,
} from "./controls.js";
import { h } from "./dom.js";
import { getPreviewUrl } from "./files.js";
import { isShown, parseNumber } from "./form.js";
import { DEFAULT_SECONDS, getCropOptions, renderKeyframes, renderPromptList } from "./lists.js";
import { renderPrompt } from "./prompts.js";
import { renderBrush } from "./region.js";
import { cancelRun, getActiveRun } from "./runs.js";
import { config } from "./server.js";
import * as settings from "./settings.js";
import { state, update } from "./store.js";

const BRUSH_FRAME_SIDE = 640;
const ACTION_HINTS = {
  extend: "The prompt says what happens next.",
  retake: "Give a time range, a region or both. That part is generated again, and the rest is kept.",
  restyle: "The prompt gives the new look, and Strength how far it may depart. The sound is kept.",
  new_sound: "The picture is kept, and the prompt says what is heard.",
  upscale: "Doubles the width and the height, and refines the detail. The sound is kept.",
};
const PLACED_NAMES = [
  "action",
  "video",
  "retake_start",
  "retake_end",
  "strength",
  "mask",
  "image_path",
  "last_image_path",
  "keyframes",
  "duration",
  "window_prompts",
];

function describeSpan({ retake_start: start, retake_end: end }) {
  if (!start.trim() && !end.trim()) return "Applies to the whole length of the video.";
  return `Applies only from ${start.trim() ? `${start} s` : "the start"} to ${end.trim() ? `${end} s` : "the end"}.`;
}

function renderRegion(form, control) {
  const frameUrl = getPreviewUrl(form.video, {
    seconds: parseNumber(form.retake_start) || 0,
    max_side: BRUSH_FRAME_SIDE,
  });
  const clearRegion = () => {
    document.getElementById("brush")?.focus();
    update(() => (form.mask = null));
  };
  return [
    frameUrl && renderBrush(form, frameUrl, getPreviewUrl(form.mask, { max_side: BRUSH_FRAME_SIDE, is_mask: true })),
    form.mask?.strokes
      ? [
          h(
            "div",
            { class: "heading" },
            renderHint("Only the painted region changes."),
            renderButton("Clear region", clearRegion, { class: "link" }),
          ),
          renderError(getControlId(form, "mask")),
        ]
      : renderFileControl(form, control),
  ];
}

function renderVideoEditing(form, controls) {
  const clearSelection = () => Object.assign(form, { mask: form.mask?.strokes ? null : form.mask });
  return h(
    "div",
    { id: "editing", class: "stack card" },
    renderFileControl(form, controls.video, {}, clearSelection),
    renderHint(ACTION_HINTS[form.action]),
    renderFields(form, [controls.retake_start, controls.retake_end, controls.strength]),
    isShown(form, "retake_start") && h("p", { id: "span" }, describeSpan(form)),
    isShown(form, "mask") && renderRegion(form, controls.mask),
  );
}

export function renderClipTab() {
  const [form, controls, run] = [state.forms.clip, config.controls.clip, getActiveRun("clip")];
  const actionOptions = controls.action.choices.map(([action, label]) => ({
    label,
    checked: form.action === action,
    onSelect: () => (form.action = action),
  }));
  const lengthenClip = () => {
    const minimum = DEFAULT_SECONDS * (form.window_prompts.length + 2);
    if (!(parseNumber(form.duration) >= minimum)) form.duration = String(minimum);
  };
  const frames = [controls.image_path, controls.last_image_path].map((control) =>
    renderFileControl(form, control, getCropOptions()),
  );
  return [
    renderRadioGroup("clip-action", "Task", actionOptions, "chips actions"),
    form.action !== "new" && renderVideoEditing(form, controls),
    renderPrompt("clip"),
    frames.some(Boolean) && h("div", { id: "frames" }, frames),
    h(
      "div",
      { id: "timeline" },
      renderKeyframes(form, controls.keyframes),
      renderPromptList(form, controls.window_prompts, "Prompt", lengthenClip),
    ),
    settings.renderCanvas("clip"),
    settings.renderDuration("clip", form.action === "extend" ? "Length to add" : "Length", config.maxSeconds),
    settings.renderPresets("clip"),
    settings.renderWarnings("clip"),
    h(
      "div",
      { class: "sections" },
      settings.renderReferenceSection("clip"),
      settings.renderSoundSection("clip"),
      settings.renderDeliverySection("clip"),
      settings.renderAdvancedSection("clip", PLACED_NAMES),
    ),
    settings.renderSubmitBar("clip", "Generate", run && renderButton("Cancel", () => cancelRun(run), { id: "cancel" })),
  ];
}
