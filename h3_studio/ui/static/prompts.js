// The prompt box, with Rewrite, the examples and Undo. Whatever replaces a prompt saves the user's own text first.
import { getControlId, renderButton, renderError, renderNotice, renderTextInput } from "./controls.js";
import { h } from "./dom.js";
import { isShown, isUploading, prepareRequest, serializeForm, showErrors } from "./form.js";
import { callServer, config } from "./server.js";
import { createSeed, createValues, setNotice, state, update, view } from "./store.js";

const MAX_UNDO_COUNT = 10;
const ROW_LISTS = ["window_prompts", "storyboard"];

/** Returns the text of every prompt that Rewrite changes, by the id of its form or row. */
function getPrompts(form) {
  const rows = ROW_LISTS.flatMap((name) => (isShown(form, name) ? form[name] : []));
  return Object.fromEntries([form, ...rows].map(({ id, prompt }) => [id, prompt]));
}

function setPrompts(form, prompts) {
  for (const values of [form, ...ROW_LISTS.flatMap((name) => form[name] ?? [])])
    values.prompt = prompts[values.id] ?? values.prompt;
}

// `undo` holds the user's earlier prompts, `assigned` the last ones that the page set, and `sources` what Rewrite made
// those from.
const getHistory = (tab) => (state.promptHistory[tab] ??= { undo: [], assigned: {}, sources: {} });
const hasUserText = (prompts, history) =>
  Object.entries(prompts).some(([id, text]) => text.trim() && text !== history.assigned[id]);

/** Runs `mutate`, which changes the prompts of `tab` or replaces its form, so that Undo restores what the user wrote. */
export function replacePrompts(tab, mutate, sources = {}) {
  update(() => {
    const [history, previous] = [getHistory(tab), getPrompts(state.forms[tab])];
    mutate();
    const current = getPrompts(state.forms[tab]);
    if (JSON.stringify(previous) === JSON.stringify(current)) return;
    if (hasUserText(previous, history)) history.undo = [...history.undo, previous].slice(-MAX_UNDO_COUNT);
    Object.assign(history, { assigned: current, sources });
  });
  setNotice(`${tab}-prompt`, null);
}

function undoPrompts(tab) {
  const [history, form] = [getHistory(tab), state.forms[tab]];
  const [current, restored] = [getPrompts(form), history.undo.pop()];
  if (hasUserText(current, history)) history.undo.unshift(current);
  const listName = ROW_LISTS.find((name) => name in form);
  for (const id of Object.keys(restored)) {
    const isRemoved = id !== form.id && !form[listName].some((row) => row.id === id);
    if (isRemoved && restored[id].trim())
      form[listName].push(createValues(config.controls[tab][listName].items, { id, seed: createSeed() }));
  }
  setPrompts(form, restored);
  Object.assign(history, { assigned: {}, sources: {} });
  document.getElementById(getControlId(form, "prompt")).focus();
  setNotice(`${tab}-prompt`, null);
}

async function rewritePrompts(tab) {
  if (view.isRewriting[tab]) return;
  const [history, form] = [getHistory(tab), serializeForm(tab)];
  const shown = getPrompts(form);
  // A rewritten prompt describes the inputs of that time, so an unedited one is rewritten from its source again.
  const getSource = ([id, text]) => [id, text === history.assigned[id] ? (history.sources[id] ?? text) : text];
  const sources = Object.fromEntries(Object.entries(shown).map(getSource));
  setPrompts(form, sources);
  update(() => (view.isRewriting[tab] = true));
  const { errors, prompts, message, warnings } = await callServer("rewrite", await prepareRequest(tab, form));
  update(() => (view.isRewriting[tab] = false));
  if (errors) return showErrors(tab, errors);
  if (JSON.stringify(shown) !== JSON.stringify(getPrompts(state.forms[tab]))) {
    return setNotice(
      `${tab}-prompt`,
      "You changed the prompt meanwhile, so it is kept. Press Rewrite again.",
      "warning",
    );
  }
  replacePrompts(tab, () => setPrompts(state.forms[tab], prompts), sources);
  setNotice(`${tab}-prompt`, [message, ...warnings].join(" "), warnings.length ? "warning" : "info");
}

export function renderPrompt(tab, { rows = 4, hasExamples = true } = {}) {
  const [form, control] = [state.forms[tab], config.controls[tab].prompt];
  const id = getControlId(form, "prompt");
  const renderExample = ([name, text]) =>
    renderButton(name, () => replacePrompts(tab, () => (form.prompt = text)), { class: "chip" });
  const rewriteProps = {
    id: `${tab}-rewrite`,
    class: "link",
    disabled: isUploading(form),
    title: "Convert to the format that H3 was trained on",
  };
  return h(
    "div",
    { class: "field prompt" },
    h(
      "div",
      { class: "heading" },
      h("label", { for: id }, control.label),
      getHistory(tab).undo.length > 0 &&
        renderButton("Undo", () => undoPrompts(tab), { id: `${tab}-undo`, class: "link" }),
      renderButton(view.isRewriting[tab] ? "Rewriting…" : "Rewrite", () => rewritePrompts(tab), rewriteProps),
    ),
    renderTextInput(form, control, { rows, style: `min-height: ${rows + 1}lh` }),
    renderError(id),
    renderNotice(`${tab}-prompt`),
    hasExamples &&
      h(
        "div",
        { class: "buttons examples" },
        h("span", { class: "hint" }, "Try"),
        Object.entries(config.examples).map(renderExample),
      ),
  );
}
