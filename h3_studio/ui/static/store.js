// The page's only state. Every element is rendered from it, and every request is serialized from it.
import { config } from "./server.js";

const STATE_KEY = "h3-state-1";
const EMBED_PROMPT_KEY = "h3-embed-prompt";

/** Survives a reload of this browser tab. */
export const state = {
  tab: "clip",
  forms: {}, // by tab
  promptHistory: {}, // by tab; see prompts.js
  openSections: {},
  runs: [],
  gallery: [],
  selectedUrl: null,
  takes: {}, // the video of each storyboard take, by "SHOT_ID SEED"
  embedPrompt: false, // also remembered across browser tabs
};

/** Derived from `state` by the server, or transient. */
export const view = {
  estimates: {},
  submitErrors: {},
  notices: {},
  progress: {},
  previews: new Map(),
  isRewriting: {},
};

const listeners = [];
let isUpdateScheduled = false;

export const subscribe = (listener) => listeners.push(listener);

/** Applies `mutate`, then renders and saves once for all changes of the current task. */
export function update(mutate) {
  mutate?.();
  if (isUpdateScheduled) return;
  isUpdateScheduled = true;
  queueMicrotask(() => {
    isUpdateScheduled = false;
    for (const listener of listeners) listener();
    try {
      sessionStorage.setItem(STATE_KEY, JSON.stringify(state));
    } catch {} // storage is full or disabled, so the state is lost on reload
  });
}

export function setEmbedPrompt(isEnabled) {
  update(() => (state.embedPrompt = isEnabled));
  try {
    localStorage.setItem(EMBED_PROMPT_KEY, isEnabled);
  } catch {} // storage is disabled
}

export const createId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(4)), (word) => word.toString(36)).join("");
export const createSeed = () => String(crypto.getRandomValues(new Uint32Array(1))[0] >>> 1);

/** Returns a form or a list row: an `id`, and `values` over the defaults of `controls`. */
export function createValues(controls, values = {}) {
  const result = { ...values, id: values.id ?? createId() };
  for (const control of Object.values(controls)) {
    const value = control.name in values ? values[control.name] : structuredClone(control.default);
    result[control.name] = control.kind === "list" ? value.map((row) => createValues(control.items, row)) : value;
  }
  return result;
}

export const createForm = (tab, values = {}) => createValues(config.controls[tab], { ...values, id: tab });
export const createShot = () => createValues(config.controls.storyboard.storyboard.items, { seed: createSeed() });

export function loadState() {
  // A reload aborts an upload, so its file has to be added again.
  const reviveFile = (_, value) => (value?.isUploading ? { name: value.name } : value);
  try {
    Object.assign(state, JSON.parse(sessionStorage.getItem(STATE_KEY), reviveFile));
    state.embedPrompt = localStorage.getItem(EMBED_PROMPT_KEY) === "true";
  } catch {} // storage is disabled
  state.forms.storyboard ??= { storyboard: [createShot(), createShot()] };
  for (const tab of Object.keys(config.controls)) state.forms[tab] = createForm(tab, state.forms[tab]);
}

/** Shows `text` in the notice named `scope`, or clears it. `onRevert` adds a button. */
export const setNotice = (scope, text, level = "info", onRevert) =>
  update(() => (view.notices[scope] = text && { text, level, onRevert }));
