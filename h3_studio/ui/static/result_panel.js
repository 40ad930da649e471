// The right half of every tab: the runs, the player with its actions, and the gallery.
import { renderButton, renderHint, renderMessage, renderNotice } from "./controls.js";
import { h } from "./dom.js";
import { editEntry, removeExpiredResults, reuseSettings } from "./gallery.js";
import { playSegments } from "./live_player.js";
import { cancelRun, continueRun } from "./runs.js";
import { config, toAbsoluteUrl } from "./server.js";
import { setNotice, state, update, view } from "./store.js";

/** Plays `urls` one after another in the player. */
export function playVideos(urls) {
  update(() => Object.assign(view, { playlist: urls, liveRunKey: null }));
  document.getElementById("result").scrollIntoView({ block: "nearest", behavior: "smooth" });
}

function renderRun(run) {
  if (run.outcome) {
    const continueButton = run.outcome.can_continue && renderButton("Continue", () => continueRun(run));
    return (
      run.outcome.text &&
      h("div", { key: run.key, class: "run" }, renderMessage(run.outcome.text, run.outcome.level), continueButton)
    );
  }
  const { text = "Sending the request", fraction, stream } = view.progress[run.key] ?? {};
  const cancelText = run.tab === "stream" ? "Stop" : "Cancel";
  return h(
    "div",
    { key: run.key, class: "run" },
    h("p", {}, run.isCancelled ? (run.isSuperseded ? "Stopping the previous run" : "Stopping") : text),
    stream && view.liveRunKey !== run.key && renderButton("Watch", () => update(() => (view.liveRunKey = run.key))),
    !run.isCancelled && renderButton(cancelText, () => cancelRun(run)),
    h("progress", { key: fraction == null, value: fraction ?? undefined, "aria-label": "Progress" }),
  );
}

function renderLiveVideo(runKey) {
  const stopLivePlayback = () => view.liveRunKey === runKey && update(() => (view.liveRunKey = null));
  // The complete mp4 replaces the segments once that does not interrupt playback.
  const switchIfIdle = (video) =>
    view.progress[runKey].outcome && video.paused && video.played.length && stopLivePlayback();
  const onmount = (video) =>
    playSegments(
      video,
      () => view.progress[runKey],
      () => setNotice("result", "The browser has muted the stream; switch the sound on in the player."),
    ).catch(() => {
      if (video.isConnected && !view.progress[runKey].outcome)
        setNotice("result", "The stream cannot be played as it comes; the whole video appears here at the end.");
      if (video.isConnected) stopLivePlayback();
    });
  const props = {
    key: runKey,
    controls: true,
    playsinline: true,
    disableremoteplayback: true,
    "aria-label": "The stream",
  };
  return h("video", { ...props, onmount, onrender: switchIfIdle, onpause: ({ target }) => switchIfIdle(target) });
}

function renderPlayer(entry, previewUrl) {
  const common = { controls: true, playsinline: true, onerror: removeExpiredResults };
  if (view.liveRunKey) return renderLiveVideo(view.liveRunKey);
  if (view.playlist) {
    const onended = () => view.playlist.length > 1 && update(() => view.playlist.shift());
    return h("video", {
      ...common,
      key: "playlist",
      src: toAbsoluteUrl(view.playlist[0]),
      autoplay: true,
      onended,
      "aria-label": "The storyboard's takes",
    });
  }
  if (!entry) {
    return (
      !previewUrl &&
      h(
        "div",
        { class: "empty" },
        h("strong", {}, "Your clip plays here"),
        renderHint("Describe what is seen and heard, then generate."),
      )
    );
  }
  // The fragment makes a phone's browser show the first frame.
  return h("video", {
    ...common,
    key: entry.url,
    src: `${toAbsoluteUrl(entry.url)}#t=0.001`,
    preload: "auto",
    "aria-label": "The clip",
  });
}

function renderActions(entry) {
  const actions = config.controls.clip.action.choices.filter(([action]) => action !== "new");
  return [
    h(
      "div",
      { id: "actions", class: "buttons" },
      h("a", { class: "button primary", href: toAbsoluteUrl(entry.url), download: entry.file.name }, "Download"),
      actions.map(([action, label]) => renderButton(label, () => editEntry(entry, action))),
      renderButton("Reuse settings", () => reuseSettings(entry)),
    ),
    h("p", { id: "caption", class: "hint" }, entry.summary),
    entry.warnings.length <= 2 && entry.warnings.map((text) => renderMessage(text, "warning")),
  ];
}

function renderReport({ warnings, report }) {
  const summary = h(
    "summary",
    {},
    h("strong", {}, "Report"),
    h("span", {}, warnings.length > 2 && `${warnings.length} warnings`),
  );
  const messages = warnings.length > 2 && warnings.map((text) => renderMessage(text, "warning"));
  return h(
    "details",
    { id: "report" },
    summary,
    h("div", { class: "stack" }, messages, h("pre", { tabindex: 0 }, report)),
  );
}

function renderGallery(shownEntry) {
  const renderEntry = (entry) => {
    const select = () =>
      update(() => {
        state.selectedUrl = entry.url;
        Object.assign(view, { playlist: null, liveRunKey: null });
        view.notices.result = null;
      });
    const video = h("video", {
      src: `${toAbsoluteUrl(entry.url)}#t=0.001`,
      preload: "metadata",
      muted: true,
      playsinline: true,
      tabindex: -1,
    });
    const shotCount = entry.shots.length;
    const caption = h(
      "span",
      {},
      `${entry.seconds.toFixed(1)} s · ${shotCount ? `${shotCount} shot${shotCount > 1 ? "s" : ""}` : entry.seed}`,
    );
    return h(
      "li",
      { key: entry.url },
      h("button", { "aria-pressed": entry === shownEntry, title: entry.summary, onclick: select }, video, caption),
    );
  };
  return [
    h(
      "div",
      { class: "heading" },
      h("strong", {}, "Gallery"),
      renderHint(`Results are deleted after ${config.keepTime}; download what you want to keep.`),
    ),
    h("ol", { id: "gallery", "aria-label": "Your results" }, state.gallery.map(renderEntry)),
  ];
}

export function renderResultPanel() {
  const isOtherVideoShown = view.playlist || (view.liveRunKey && !view.progress[view.liveRunKey].outcome);
  const entry = !isOtherVideoShown && state.gallery.find(({ url }) => url === state.selectedUrl);
  const previewUrl = state.runs
    .map((run) => !run.outcome && !run.isCancelled && view.progress[run.key]?.preview_url)
    .findLast(Boolean);
  const player = renderPlayer(entry, previewUrl);
  const isEmpty = !state.runs.length && !state.gallery.length && !view.playlist && !view.notices.result;
  return h(
    "section",
    { id: "result", class: `stack ${isEmpty ? "is-empty" : ""}`, "aria-label": "Result" },
    h("div", { id: "runs", class: "stack", role: "status" }, state.runs.map(renderRun)),
    renderNotice("result"),
    h(
      "div",
      { id: "player" },
      player,
      previewUrl && h("img", { class: "preview", alt: "Preview of the clip", src: previewUrl }),
    ),
    entry && h("div", { key: "actions", class: "stack" }, renderActions(entry)),
    state.gallery.length > 0 && h("div", { key: "gallery" }, renderGallery(entry)),
    entry && renderReport(entry),
  );
}
