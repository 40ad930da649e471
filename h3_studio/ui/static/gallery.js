// The gallery's actions. Each replaces a whole form, so that no value of an earlier request remains in it.
import { focusControl } from "./form.js";
import { replacePrompts } from "./prompts.js";
import { callServer, config, toAbsoluteUrl, uploadFile } from "./server.js";
import { createForm, setNotice, state, update } from "./store.js";

const MAX_DEFAULT_RETAKE_SECONDS = 5;
// What describes the subject and the look. Keyframes, seeds and lengths belong to the original timeline.
const INHERITED_NAMES = ["references", "ref_size", "loras", "preset", "steps", "decoder", "attention", "step_cache"];
const MUSIC_NAMES = ["music", "music_gain", "music_start"];
const INHERITED_BY_ACTION = { extend: ["soundtrack", ...MUSIC_NAMES], retake: MUSIC_NAMES, new_sound: MUSIC_NAMES };
const KEYFRAME_NAMES = ["image_path", "last_image_path", "keyframes"];

/** Replaces the form of `tab`. Its `notice` offers to return to the previous one. */
export function loadForm(tab, values, notice) {
  const previous = state.forms[tab];
  replacePrompts(tab, () => {
    state.forms[tab] = createForm(tab, structuredClone(values));
    state.tab = tab;
  });
  setNotice("form", notice, "info", () => loadForm(tab, previous, null));
  focusControl("form");
}

export function reuseSettings(entry) {
  const values = entry.tab === "storyboard" ? entry.form : { ...entry.form, seed: entry.seed, variations: "" };
  loadForm(entry.tab, values, "The clip's settings and inputs are restored.");
}

/** Fills the Generate tab with a request that applies `action` to the gallery's `entry`. */
export function editEntry(entry, action) {
  const { form, file, seconds } = entry;
  const hasOwnKeyframes = action === "upscale" && form.action === "new";
  const names = [
    ...(entry.tab === "stream" ? [] : INHERITED_NAMES),
    ...(INHERITED_BY_ACTION[action] ?? []),
    ...(hasOwnKeyframes ? KEYFRAME_NAMES : []),
  ];
  const values = Object.fromEntries(Object.entries(form).filter(([name]) => names.includes(name)));
  Object.assign(values, { action, video: file, prompt: hasOwnKeyframes ? form.prompt : entry.last_prompt });
  if (action === "upscale") values.seed = entry.seed;
  // New sound copies the video stream, which has that size already.
  else if (action !== "new_sound") values.output_size = form.output_size ?? "";
  if (action === "retake")
    values.retake_start = (seconds - Math.min(seconds / 2, MAX_DEFAULT_RETAKE_SECONDS)).toFixed(1);
  loadForm("clip", values, `The form now works on ${file.name}.`);
}

/** Restores the form that the server function `name` reads from a browser File: an mp4 or a saved storyboard. */
export async function restoreFromFile(name, file) {
  setNotice("form", `Reading ${file.name}`);
  const upload = await uploadFile(file);
  const { errors, tab, values, notice } = upload.error
    ? { errors: [upload.error] }
    : await callServer(name, { file: upload });
  if (errors) setNotice("form", Object.values(errors)[0], "error");
  else loadForm(tab, values, notice);
}

/** Removes the results that the server has deleted. */
export async function removeExpiredResults() {
  const urls = [...state.gallery, ...Object.values(state.takes)].map(({ url }) => url);
  const isExpired = async (url) =>
    [403, 404].includes((await fetch(toAbsoluteUrl(url), { method: "HEAD" }).catch(() => ({}))).status);
  const results = await Promise.all(urls.map(isExpired));
  const expired = new Set(urls.filter((_, index) => results[index]));
  if (expired.has(state.selectedUrl))
    setNotice("result", `That clip is no longer on the server, which keeps results for ${config.keepTime}.`, "warning");
  update(() => {
    state.gallery = state.gallery.filter(({ url }) => !expired.has(url));
    state.takes = Object.fromEntries(Object.entries(state.takes).filter(([, { url }]) => !expired.has(url)));
    if (expired.has(state.selectedUrl)) state.selectedUrl = state.gallery[0]?.url;
  });
}
