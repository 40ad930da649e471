// The groups of controls that the tabs share.
import {
  getControlId,
  renderButton,
  renderCheckbox,
  renderError,
  renderFields,
  renderHint,
  renderMessage,
  renderRadioGroup,
  renderSection,
  renderTextInput,
} from "./controls.js";
import { h } from "./dom.js";
import { focusControl, getErrors, getEstimate, isEstimateStale, isShown, isUploading, parseNumber } from "./form.js";
import { renderLoras, renderReferences } from "./lists.js";
import { getActiveRun, startRun } from "./runs.js";
import { config } from "./server.js";
import { setEmbedPrompt, state, update } from "./store.js";

const SOUND_NAMES = ["music", "music_gain", "music_start", "soundtrack", "soundtrack_start", "keep_sound"];
const DELIVERY_NAMES = ["output_size", "output_duration", "upscale"];
const SHARED_NAMES = [
  "prompt",
  "canvas",
  "preset",
  "references",
  "ref_size",
  "loras",
  ...SOUND_NAMES,
  ...DELIVERY_NAMES,
];
const OUTPUT_SIZES = ["1920x1080", "1080x1920", "1080x1080", "1280x720"];

const selectControls = (tab, names) => names.map((name) => config.controls[tab][name]).filter(Boolean);
const renderHeading = (text, ...children) => h("div", { class: "heading" }, h("strong", {}, text), children);

/** Returns the aspect ratio and resolution buttons. Both are views of the one `canvas` value. */
export function renderCanvas(tab) {
  const [form, canvases] = [state.forms[tab], config.canvases[tab]];
  if (!isShown(form, "canvas")) return null;
  const id = getControlId(form, "canvas");
  const current = canvases.find(({ sizes }) => sizes.includes(form.canvas));
  const level = Math.max(0, current?.sizes.indexOf(form.canvas) ?? 0);
  const [width, height] = getEstimate(tab).size ?? [16, 9];
  const getDistance = ({ ratio }) => Math.abs(Math.log((ratio * height) / width));
  const nearest = current ?? canvases.toSorted((a, b) => getDistance(a) - getDistance(b))[0];
  const aspectOptions = canvases.map((canvas) => ({
    label: [
      h("i", { style: `aspect-ratio: ${canvas.ratio}; ${canvas.ratio > 1 ? "width" : "height"}: 1.1em` }),
      canvas.label,
    ],
    checked: canvas === current,
    onSelect: () => (form.canvas = canvas.sizes[level]),
  }));
  const levelOptions = ["Small", "Full"].map((label, index) => ({
    label,
    checked: Boolean(current) && index === level,
    onSelect: () => (form.canvas = nearest.sizes[index]),
  }));
  const placeholder = getEstimate(tab).size ? `${width}x${height}` : "WxH";
  return h(
    "div",
    { class: "field" },
    renderHeading("Aspect ratio"),
    renderRadioGroup(`${tab}-aspect`, "Aspect ratio", [
      { label: "Auto", checked: !form.canvas, onSelect: () => (form.canvas = "") },
      ...aspectOptions,
    ]),
    h(
      "div",
      { class: "inline" },
      h("label", { for: id }, "Size"),
      renderRadioGroup(`${tab}-resolution`, "Resolution", levelOptions),
      renderTextInput(form, config.controls[tab].canvas, { placeholder, class: "size" }),
    ),
    renderError(id),
  );
}

export function renderDuration(tab, label, maximum) {
  const form = state.forms[tab];
  if (!isShown(form, "duration")) return null;
  const id = getControlId(form, "duration");
  const value = String(Math.min(maximum, Math.max(config.minSeconds, Math.round(parseNumber(form.duration)) || 0)));
  const oninput = ({ target }) => update(() => (form.duration = target.value));
  const slider = h("input", {
    type: "range",
    min: config.minSeconds,
    max: maximum,
    value,
    oninput,
    "aria-label": `${label} slider`,
  });
  const input = renderTextInput(form, config.controls[tab].duration);
  return h(
    "div",
    { class: "field" },
    h("div", { class: "inline" }, h("label", { for: id }, label), slider, input, "s"),
    renderError(id),
  );
}

/** Returns one option for each preset, with its time and quota for this request. */
export function renderPresets(tab) {
  const [form, estimate] = [state.forms[tab], getEstimate(tab)];
  const id = getControlId(form, "preset");
  const selectedName = form.preset || estimate.preset || config.presets[0][0];
  const options = config.presets.map(([name, summary]) => {
    const { cost, steps, error } = estimate.presets?.[name] ?? {};
    return {
      label: [
        h("strong", {}, name),
        h("span", { class: "cost" }, cost),
        h("span", { class: "hint" }, error ?? (summary || (steps && `${steps} steps.`))),
      ],
      checked: name === selectedName,
      disabled: Boolean(error) && name !== selectedName,
      onSelect: () => Object.assign(form, { preset: name, steps: "", step_cache: false }),
    };
  });
  return h(
    "div",
    { class: "field" },
    renderHeading("Speed"),
    renderRadioGroup(id, "Speed", options, "presets"),
    renderError(id),
  );
}

export function renderReferenceSection(tab) {
  const [form, { references, ref_size }] = [state.forms[tab], config.controls[tab]];
  return renderSection(
    form,
    "References",
    [references, ref_size],
    renderReferences(form, references),
    renderFields(form, [ref_size]),
  );
}

export function renderSoundSection(tab) {
  const controls = selectControls(tab, SOUND_NAMES);
  return renderSection(state.forms[tab], "Music and sound", controls, renderFields(state.forms[tab], controls));
}

export function renderDeliverySection(tab) {
  const [form, controls] = [state.forms[tab], selectControls(tab, DELIVERY_NAMES)];
  const sizeOptions = ["", ...OUTPUT_SIZES].map((size) => ({
    label: size || "As generated",
    checked: form.output_size === size,
    onSelect: () => (form.output_size = size),
  }));
  return renderSection(
    form,
    "Delivery",
    controls,
    "output_size" in form && renderRadioGroup(`${tab}-output_sizes`, "Common output sizes", sizeOptions),
    renderFields(form, controls),
    renderCheckbox("embed-prompt", "Store the prompt in the mp4", state.embedPrompt, setEmbedPrompt),
    renderHint("Anyone who has the file can then read it. This browser remembers the choice."),
  );
}

/** Returns the LoRAs, and every control that is not among `placedNames`, so that a new request option appears by itself. */
export function renderAdvancedSection(tab, placedNames) {
  const [form, { loras }] = [state.forms[tab], config.controls[tab]];
  const controls = Object.values(config.controls[tab]).filter(
    ({ name }) => ![...SHARED_NAMES, ...placedNames].includes(name),
  );
  return renderSection(
    form,
    "LoRAs and advanced",
    [loras, ...controls],
    renderLoras(form, loras),
    renderFields(form, controls),
  );
}

export function renderWarnings(tab) {
  const { warnings = [], notes = [] } = getEstimate(tab);
  return h(
    "div",
    { id: "warnings", class: "stack" },
    warnings.map((text) => renderMessage(text, "warning")),
    notes.map((text) => renderMessage(text, "info")),
  );
}

export const canStartRun = (tab) => !getActiveRun(tab) && !isUploading(state.forms[tab]);

/** Returns the bar that stays in view: the estimate or the first error, and the buttons. */
export function renderSubmitBar(tab, text, ...buttons) {
  const [[errorId, error] = []] = Object.entries(getErrors(tab));
  const { summary = "", warnings = [] } = getEstimate(tab);
  const { seed } = state.forms[tab];
  const showWarnings = () => document.getElementById("warnings").scrollIntoView({ block: "center" });
  const warningLink =
    warnings.length > 0 &&
    renderButton(`${warnings.length} warning${warnings.length > 1 ? "s" : ""}`, showWarnings, { class: "link" });
  const line = isUploading(state.forms[tab])
    ? h("p", {}, "Uploading…")
    : errorId
      ? renderButton(error, () => focusControl(errorId), { class: "message error" })
      : (renderMessage(error, "error", { role: "alert" }) ??
        h("p", {}, summary, seed?.trim() && ` Seed ${seed}.`, " ", warningLink));
  // aria-disabled keeps the keyboard focus on the button during a run.
  const props = { id: "generate", class: "primary", "aria-disabled": !canStartRun(tab), title: "Ctrl+Enter" };
  return h(
    "div",
    { class: "submit-bar" },
    h("div", { id: "estimate", "aria-busy": isEstimateStale(tab) }, line),
    h(
      "div",
      { class: "buttons" },
      renderButton(text, () => canStartRun(tab) && startRun(tab), props),
      buttons,
    ),
  );
}
