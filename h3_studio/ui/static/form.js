// Decides which controls are shown, serializes exactly those, and keeps the estimate of the current form up to date.
import { uploadRegion } from "./region.js";
import { callServer, config, sleep } from "./server.js";
import { state, update, view } from "./store.js";

const ESTIMATE_DELAY_MS = 250;
const SPAN = ["retake_start", "retake_end"];
const LENGTH = ["duration", "window_prompts", "upscale"];
const HIDDEN_BY_ACTION = {
  new: ["video", ...SPAN, "strength", "mask", "keep_sound"],
  extend: ["image_path", ...SPAN, "strength", "mask", "keep_sound", "upscale"],
  retake: [...LENGTH, "strength"],
  restyle: LENGTH,
  new_sound: [
    ...LENGTH,
    "strength",
    "mask",
    "keep_sound",
    "canvas", // any canvas would resize the video stream, which is otherwise copied
    "image_path",
    "last_image_path",
    "keyframes",
    "soundtrack",
    "soundtrack_start",
  ],
  upscale: [...LENGTH, ...SPAN, "strength", "mask", "keep_sound", "variations"],
};
const CONDITIONS = {
  music_gain: (values) => values.music,
  music_start: (values) => values.music,
  soundtrack_start: (values) => values.soundtrack,
  ref_size: (values) => values.action === undefined || values.references.length, // shots share references
  first_frame: (shot) => shot.transition !== "continue",
  start: (reference) => reference.file?.kind !== "image",
  sound: (reference) => (reference.file?.kind ?? "video") === "video",
};

/** Returns whether the form or row `values` has the control `name`. A hidden control is neither rendered nor sent. */
export const isShown = (values, name) =>
  name in values &&
  !HIDDEN_BY_ACTION[values.action]?.includes(name) &&
  Boolean(CONDITIONS[name]?.(values) ?? !(name in CONDITIONS));

export function serializeValues(controls, values) {
  const result = { id: values.id };
  for (const { name, kind, items } of Object.values(controls).filter(({ name }) => isShown(values, name))) {
    result[name] = kind === "list" ? values[name].map((row) => serializeValues(items, row)) : values[name];
  }
  return result;
}

export const serializeForm = (tab, form = state.forms[tab]) =>
  structuredClone(serializeValues(config.controls[tab], form));

/** Returns the arguments of a server function that takes a serialized `form`. */
export async function prepareRequest(tab, form) {
  const mask = form.mask?.strokes ? { mask: await uploadRegion(form.mask) } : {};
  return { tab, form: { ...form, ...mask }, embed_prompt: state.embedPrompt };
}

export const isUploading = (value) =>
  value?.isUploading || (value instanceof Object && Object.values(value).some(isUploading));
export const getFormKey = (tab) => JSON.stringify(serializeForm(tab));
export const getEstimate = (tab = state.tab) => view.estimates[tab] ?? {};
export const isEstimateStale = (tab) => getEstimate(tab).formKey !== getFormKey(tab);

/** Returns the current messages by control id. The id "" is for a message that belongs to no control. */
export const getErrors = (tab = state.tab) => ({ ...getEstimate(tab).errors, ...view.submitErrors[tab]?.errors });

/** Shows the `errors` of a rejected request until the form changes, and moves the focus to the first of them. */
export function showErrors(tab, errors) {
  update(() => (view.submitErrors[tab] = { errors, formKey: getFormKey(tab) }));
  focusControl(Object.keys(errors)[0]);
}

export function focusControl(id) {
  setTimeout(() => {
    const element = document.getElementById(id);
    for (let section = element?.closest("details"); section; section = section.parentElement.closest("details"))
      section.open = true;
    element?.focus({ preventScroll: true });
    element?.scrollIntoView({ block: id === "form" ? "start" : "center" });
  });
}

let isEstimating = false;

/** Requests estimates one at a time, until the last one is of the form as it is now. */
export async function refreshEstimate() {
  const submitted = view.submitErrors[state.tab];
  if (submitted && submitted.formKey !== getFormKey(state.tab)) update(() => delete view.submitErrors[state.tab]);
  if (isEstimating) return;
  isEstimating = true;
  while (
    isEstimateStale(state.tab) &&
    !isUploading(state.forms[state.tab]) &&
    !document.activeElement?.dataset.defersEstimate
  ) {
    const { tab } = state;
    const formKey = getFormKey(tab);
    if (view.estimates[tab]) await sleep(ESTIMATE_DELAY_MS);
    if (formKey !== getFormKey(tab)) continue;
    const estimate = await callServer("estimate", await prepareRequest(tab, JSON.parse(formKey)));
    // An invalid form has no size. Keeping the last one keeps the crop previews.
    if (formKey === getFormKey(tab))
      update(() => (view.estimates[tab] = { size: getEstimate(tab).size, ...estimate, formKey }));
  }
  isEstimating = false;
}

export const parseNumber = (text) => Number.parseFloat(String(text).replace(",", "."));
