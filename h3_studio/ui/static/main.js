// The page's entry point. It renders everything from the state in store.js, after every change.
import { renderClipTab } from "./clip_tab.js";
import { renderButton, renderMessage, renderNotice } from "./controls.js";
import { h, patchChildren } from "./dom.js";
import { renderFileButton } from "./files.js";
import { refreshEstimate } from "./form.js";
import { loadForm, removeExpiredResults, restoreFromFile } from "./gallery.js";
import { renderResultPanel } from "./result_panel.js";
import { followRun, getActiveRun, sendPrompt, startRun } from "./runs.js";
import { callServer, config, connection } from "./server.js";
import { canStartRun } from "./settings.js";
import { createShot, loadState, state, subscribe, update, view } from "./store.js";
import { renderStoryboardTab } from "./storyboard_tab.js";
import { renderStreamTab } from "./stream_tab.js";

const STATUS_INTERVAL_MS = 30_000;
const TABS = {
  clip: { label: "Generate", render: renderClipTab },
  storyboard: { label: "Storyboard", render: renderStoryboardTab },
  stream: { label: "Live", render: renderStreamTab },
};

function renderTabList() {
  const names = Object.keys(TABS);
  const selectTab = (name) => {
    update(() => {
      state.tab = name;
      view.notices.form = null;
    });
    document.getElementById(`${name}-tab`).focus();
  };
  const onkeydown = ({ key }) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (offset) selectTab(names.at((names.indexOf(state.tab) + offset) % names.length));
  };
  const renderTab = (name) => {
    const isSelected = name === state.tab;
    const props = {
      id: `${name}-tab`,
      role: "tab",
      "aria-selected": isSelected,
      "aria-controls": "form",
      tabindex: isSelected ? 0 : -1,
    };
    return renderButton(TABS[name].label, () => selectTab(name), props);
  };
  return h("div", { role: "tablist", onkeydown }, names.map(renderTab));
}

function renderHeader() {
  const resetForm = () =>
    loadForm(state.tab, state.tab === "storyboard" ? { storyboard: [createShot()] } : {}, "The form is reset.");
  const restoreProps = { id: "restore", class: "link", title: "Choose or drop an mp4 that was made here" };
  return h(
    "header",
    {},
    h("h1", {}, "MiniMax H3 Studio"),
    renderTabList(),
    h(
      "div",
      { class: "buttons" },
      renderFileButton(restoreProps, ([file]) => restoreFromFile("restore_settings", file), "Reuse an mp4's settings"),
      renderButton("Reset", resetForm, { class: "link" }),
    ),
  );
}

function renderFooter() {
  const renderLink = (href, text) => h("a", { href, target: "_blank", rel: "noopener" }, text);
  const terms = ["Powered by MiniMax H3. By generating you accept the ", renderLink(config.termsUrl, "terms"), ". "];
  const reportLink = config.reportUrl && renderLink(config.reportUrl, "Report abuse");
  return h(
    "div",
    { class: "footer hint" },
    h("p", { id: "status" }, view.status),
    h("p", {}, terms, "Clips are tagged as AI-generated; say so wherever you post them. ", reportLink),
  );
}

function submitOnControlEnter(event) {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (canStartRun(state.tab)) startRun(state.tab);
  else if (state.tab === "stream" && getActiveRun("stream")) sendPrompt(getActiveRun("stream"));
}

function renderPage(root) {
  const focusedId = document.activeElement?.id;
  const formProps = {
    id: "form",
    key: state.tab,
    class: "stack",
    role: "tabpanel",
    "aria-labelledby": `${state.tab}-tab`,
    tabindex: -1,
  };
  patchChildren(root, [
    renderHeader(),
    renderMessage(config.modelNotice, "info", { id: "model-notice" }),
    connection.isLost &&
      renderMessage("The connection is lost; reconnecting. A running clip goes on.", "warning", {
        id: "offline",
        role: "alert",
      }),
    h(
      "div",
      { class: "columns" },
      h("section", { ...formProps, onkeydown: submitOnControlEnter }, renderNotice("form"), TABS[state.tab].render()),
      renderResultPanel(),
    ),
    renderFooter(),
  ]);
  // Moving an element, as when rows are reordered, removes its focus.
  if (focusedId && document.activeElement === document.body)
    document.getElementById(focusedId)?.focus({ preventScroll: true });
}

async function refreshStatus() {
  const { status } = await callServer("get_status", {});
  update(() => (view.status = status));
}

export function startPage(root, pageConfig) {
  Object.assign(config, pageConfig);
  loadState();
  subscribe(() => renderPage(root));
  subscribe(refreshEstimate);
  connection.addEventListener("change", () => update());
  // The status changes when a maintainer builds a package, in a Gradio tab that hides this element meanwhile.
  new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && refreshStatus()).observe(root);
  setInterval(() => document.hidden || refreshStatus(), STATUS_INTERVAL_MS);
  update();
  removeExpiredResults();
  for (const run of state.runs) if (!run.outcome) followRun(run);
}
