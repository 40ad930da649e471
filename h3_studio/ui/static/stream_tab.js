// The Live tab.
import { renderButton, renderFileControl, renderMessage } from "./controls.js";
import { h } from "./dom.js";
import { parseNumber } from "./form.js";
import { renderPromptList } from "./lists.js";
import { renderPrompt } from "./prompts.js";
import { cancelRun, getActiveRun, sendPrompt } from "./runs.js";
import { config } from "./server.js";
import * as settings from "./settings.js";
import { state } from "./store.js";

const MAX_SLIDER_SECONDS = 60;

export function renderStreamTab() {
  const [form, controls, run] = [state.forms.stream, config.controls.stream, getActiveRun("stream")];
  const getNextChange = () => {
    const lastTime = Math.max(0, ...form.prompt_changes.map((row) => parseNumber(row.seconds) || 0));
    return { seconds: String(Number(((lastTime + (parseNumber(form.duration) || lastTime)) / 2).toFixed(1))) };
  };
  return [
    renderMessage(config.streamUnavailableReason, "warning", { id: "stream-unavailable" }),
    renderPrompt("stream"),
    renderPromptList(form, controls.prompt_changes, "Prompt", getNextChange),
    renderFileControl(form, controls.opening),
    settings.renderCanvas("stream"),
    settings.renderDuration("stream", "Length", MAX_SLIDER_SECONDS),
    settings.renderWarnings("stream"),
    h(
      "div",
      { class: "sections" },
      settings.renderDeliverySection("stream"),
      settings.renderAdvancedSection("stream", ["prompt_changes", "opening", "duration"]),
    ),
    settings.renderSubmitBar(
      "stream",
      "Start",
      run && [
        renderButton("Send prompt", () => sendPrompt(run), { id: "send" }),
        renderButton("Stop", () => cancelRun(run), { id: "cancel" }),
      ],
    ),
  ];
}
