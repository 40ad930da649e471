// The Storyboard tab. A take is a seed: the server caches each shot by its inputs, so choosing a take again costs nothing.
import {
  getControlId,
  renderButton,
  renderControl,
  renderError,
  renderFields,
  renderFileControl,
  renderHint,
  renderRadioGroup,
  renderSection,
  renderTextInput,
} from "./controls.js";
import { h } from "./dom.js";
import { renderFileButton } from "./files.js";
import { focusControl, getEstimate, prepareRequest, serializeForm, showErrors } from "./form.js";
import { restoreFromFile } from "./gallery.js";
import { getCropOptions, renderKeyframes, renderLoras, renderReferences, renderRowButtons } from "./lists.js";
import { renderPrompt } from "./prompts.js";
import { playVideos } from "./result_panel.js";
import { cancelRun, getActiveRun, getShotKey, startRun } from "./runs.js";
import { callServer, config, toAbsoluteUrl } from "./server.js";
import * as settings from "./settings.js";
import { createSeed, createShot, state, update } from "./store.js";

const TAB = "storyboard";

const getTake = (shot, seed = shot.seed) => state.takes[`${shot.id} ${seed}`];

/** Generates shot `index` with a new seed, and those that it continues from. */
function startNewTake(index) {
  if (!settings.canStartRun(TAB)) return;
  const form = state.forms[TAB];
  const size = getEstimate(TAB).size;
  form.storyboard[index].seed = createSeed();
  const shots = serializeForm(TAB).storyboard;
  // A soundtrack ties each shot to its position in the film, and an exact length changes the last shot.
  const start = form.soundtrack ? 0 : shots.findLastIndex((shot, other) => other <= index && shot.transition === "cut");
  if (form.output_duration.trim() && index === shots.length - 1) return startRun(TAB);
  const canvas = form.canvas || !size ? form.canvas : size.join("x");
  const withoutMusic = { music: null, music_gain: config.controls[TAB].music_gain.default, music_start: "" };
  startRun(TAB, { storyboard: shots.slice(start, index + 1), canvas, output_duration: "", ...withoutMusic });
}

async function saveStoryboard() {
  const { errors, url } = await callServer("save_storyboard", await prepareRequest(TAB, serializeForm(TAB)));
  if (errors) return showErrors(TAB, errors);
  Object.assign(document.createElement("a"), { href: toAbsoluteUrl(url), download: "storyboard.zip" }).click();
}

function renderThumbnail(shot, index, isOutdated) {
  const take = getTake(shot);
  if (!take) return h("div", { class: "thumbnail hint" }, "No take yet");
  const image = h("img", { alt: "", src: toAbsoluteUrl(take.thumbnailUrl) });
  const props = { class: "thumbnail", "aria-label": `Play shot ${index + 1}` };
  return renderButton(
    [image, h("span", {}, isOutdated ? "▶ Changed since" : "▶")],
    () => playVideos([take.url]),
    props,
  );
}

function renderTakes(shot, index) {
  const options = shot.takes.map((seed, takeIndex) => ({
    label: [
      getTake(shot, seed) && h("img", { alt: "", src: toAbsoluteUrl(getTake(shot, seed).thumbnailUrl) }),
      `Take ${takeIndex + 1}`,
    ],
    checked: seed === shot.seed,
    onSelect: () => (shot.seed = seed),
  }));
  return h(
    "div",
    { class: "buttons" },
    options.length > 0 &&
      renderRadioGroup(getControlId(shot, "takes"), `Takes of shot ${index + 1}`, options, "chips takes"),
    renderButton("New take", () => startNewTake(index), { key: "new", "aria-disabled": !settings.canStartRun(TAB) }),
  );
}

function renderShot(shot, index, serializedForm) {
  const form = state.forms[TAB];
  const {
    prompt,
    duration,
    transition,
    takes,
    first_frame,
    last_frame,
    keyframes,
    references,
    loras,
    seed,
    ...others
  } = config.controls[TAB].storyboard.items;
  const startWithCut = () => form.storyboard.length && (form.storyboard[0].transition = "cut");
  const isOutdated = getTake(shot)?.shotKey !== getShotKey(serializedForm, index);
  const sectionControls = [first_frame, last_frame, keyframes, references, loras, ...Object.values(others)];
  return h(
    "li",
    { key: shot.id, class: "stack card shot" },
    h(
      "div",
      { class: "heading" },
      h("label", { for: getControlId(shot, "prompt") }, `Shot ${index + 1}`),
      renderRowButtons(form, "storyboard", index, `shot ${index + 1}`, true, startWithCut),
    ),
    h(
      "div",
      { class: "shot-body" },
      renderThumbnail(shot, index, isOutdated),
      renderTextInput(shot, prompt, { rows: 3 }),
    ),
    renderError(getControlId(shot, "prompt")),
    h(
      "div",
      { class: "fields" },
      renderControl(shot, duration),
      index > 0 && renderControl(shot, transition),
      renderControl(shot, seed),
    ),
    renderTakes(shot, index),
    renderSection(
      shot,
      "Frames and more",
      sectionControls,
      [first_frame, last_frame].map((control) => renderFileControl(shot, control, getCropOptions())),
      renderKeyframes(shot, keyframes),
      renderReferences(shot, references),
      renderLoras(shot, loras),
      renderFields(shot, Object.values(others)),
    ),
  );
}

export function renderStoryboardTab() {
  const [form, run, serializedForm] = [state.forms[TAB], getActiveRun(TAB), serializeForm(TAB)];
  const takeUrls = form.storyboard.flatMap((shot) => getTake(shot)?.url ?? []);
  const addShot = () => {
    const shot = createShot();
    update(() => form.storyboard.push(shot));
    focusControl(getControlId(shot, "prompt"));
  };
  return [
    renderHint(
      "Each shot is generated once and then reused, so a change costs only that shot and those that continue from it.",
    ),
    h(
      "ol",
      { id: "shots", class: "stack" },
      form.storyboard.map((shot, index) => renderShot(shot, index, serializedForm)),
    ),
    h(
      "div",
      { class: "buttons" },
      renderButton("+ Shot", addShot, { id: getControlId(form, "storyboard") }),
      renderButton("Play all takes", () => playVideos(takeUrls), { disabled: !takeUrls.length }),
      renderButton("Save", saveStoryboard),
      renderFileButton({ id: "open-storyboard" }, ([file]) => restoreFromFile("open_storyboard", file), "Open"),
    ),
    renderError(getControlId(form, "storyboard")),
    renderPrompt(TAB, { rows: 2, hasExamples: false }),
    settings.renderCanvas(TAB),
    settings.renderPresets(TAB),
    settings.renderWarnings(TAB),
    h(
      "div",
      { class: "sections" },
      settings.renderReferenceSection(TAB),
      settings.renderSoundSection(TAB),
      settings.renderDeliverySection(TAB),
      settings.renderAdvancedSection(TAB, ["storyboard"]),
    ),
    settings.renderSubmitBar(
      TAB,
      "Generate film",
      run && renderButton("Cancel", () => cancelRun(run), { id: "cancel" }),
    ),
  ];
}
