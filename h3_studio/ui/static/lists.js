// The list controls: keyframes, references, LoRAs and later prompts. Rows are keyed by id, so their inputs move with them.
import {
  getControlId,
  getFileCaption,
  ignoreDoubleClick,
  renderButton,
  renderControl,
  renderError,
  renderFields,
  renderFileTile,
  renderHint,
  renderTextInput,
} from "./controls.js";
import { h } from "./dom.js";
import { renderFileButton, startUpload } from "./files.js";
import { focusControl, getEstimate, isShown, parseNumber } from "./form.js";
import { createValues, update } from "./store.js";

export const DEFAULT_SECONDS = 5;
// An estimate downloads the LoRA, so it waits until the id is complete.
const HUB_ID_PROPS = {
  class: "description",
  "aria-label": "Hub id",
  placeholder: "OWNER/REPO[/FILE]",
  "data-defers-estimate": "true",
  onblur: () => setTimeout(update),
};

/** Returns the buttons that remove and, if `isOrdered`, move row `index` of the list `values[name]`. */
export function renderRowButtons(values, name, index, noun, isOrdered, onChange) {
  const rows = values[name];
  const changeRows = (mutate) =>
    update(() => {
      mutate();
      onChange?.();
    });
  const renderMoveButton = (text, direction, offset) => {
    const canMove = Boolean(rows[index + offset]);
    const moveRow = () => canMove && changeRows(() => rows.splice(index + offset, 0, ...rows.splice(index, 1)));
    // aria-disabled keeps the focus on a row that has reached the end of the list.
    const props = {
      id: `${rows[index].id}-${direction}`,
      class: "icon",
      "aria-label": `Move ${noun} ${direction}`,
      "aria-disabled": !canMove,
    };
    return renderButton(text, ignoreDoubleClick(moveRow), props);
  };
  const removeRow = () => {
    document.getElementById(getControlId(values, name)).focus({ preventScroll: true });
    changeRows(() => rows.splice(index, 1));
  };
  return h(
    "div",
    { class: "row-buttons" },
    isOrdered && [renderMoveButton("↑", "up", -1), renderMoveButton("↓", "down", 1)],
    renderButton("✕", ignoreDoubleClick(removeRow), { class: "icon", "aria-label": `Remove ${noun}` }),
  );
}

function renderList(values, control, renderRow, ...footer) {
  if (!control || !isShown(values, control.name)) return null;
  const id = getControlId(values, control.name);
  const rows = values[control.name].map((row, index) => h("li", { key: row.id }, renderRow(row, index)));
  return h(
    "div",
    { id: `${id}-list`, class: "list" },
    rows.length > 0 && h("ol", {}, rows),
    h("div", { class: "buttons" }, footer),
    renderError(id),
  );
}

function renderFileRow(row, control, fileName, previewOptions, caption, buttons) {
  const { [fileName]: fileControl, ...others } = control.items;
  const description =
    typeof row[fileName] === "string"
      ? renderTextInput(row, fileControl, HUB_ID_PROPS)
      : [
          renderFileTile(row, fileControl, previewOptions),
          h("div", { class: "description" }, h("span", { class: "name" }, getFileCaption(row[fileName])), caption),
        ];
  return [description, buttons, renderFields(row, Object.values(others)), renderError(getControlId(row, fileName))];
}

function renderAddFilesButton(values, control, fileName, text, getDefaults = () => ({})) {
  const rows = values[control.name];
  const addFile = (file) => {
    // A row that was restored from an mp4 waits for its file.
    const emptyRows = rows.filter(
      ({ [fileName]: value }) => typeof value !== "string" && !value.path && !value.isUploading,
    );
    const row =
      emptyRows.find((row) => row[fileName].name === file.name) ?? emptyRows.find((row) => !row[fileName].name);
    if (row) row[fileName] = startUpload(file);
    else rows.push(createValues(control.items, { ...getDefaults(), [fileName]: startUpload(file) }));
  };
  const props = { id: getControlId(values, control.name), multiple: true };
  return renderFileButton(props, (files) => update(() => files.forEach(addFile)), text);
}

/** Returns the middle of the longest interval of the clip that has no keyframe. */
function findFreeTime(values) {
  const getNumber = (name) => (isShown(values, name) ? parseNumber(values[name]) : NaN);
  const start = getNumber("retake_start") || 0;
  const end = getNumber("retake_end") || getNumber("duration") || values.video?.duration || DEFAULT_SECONDS;
  const inner = values.keyframes.map((row) => parseNumber(row.seconds)).filter((time) => time > start && time < end);
  const times = [start, ...inner.sort((a, b) => a - b), end];
  const gaps = times.slice(1).map((time, index) => time - times[index]);
  const index = gaps.indexOf(Math.max(...gaps));
  return String(Number((times[index] + gaps[index] / 2).toFixed(2)));
}

export const getCropOptions = () => ({ crop: getEstimate().size });

/** Returns the `renderRow` of a list of files whose order does not matter. */
const makeFileRowRenderer = (values, control, fileName, noun, previewOptions) => (row, index) => {
  const buttons = renderRowButtons(values, control.name, index, `${noun} ${index + 1}`);
  return renderFileRow(row, control, fileName, previewOptions, null, buttons);
};

export const renderKeyframes = (values, control) =>
  renderList(
    values,
    control,
    makeFileRowRenderer(values, control, "file", "keyframe", getCropOptions()),
    renderAddFilesButton(values, control, "file", "+ Keyframe", () => ({ seconds: findFreeTime(values) })),
  );

export function renderReferences(values, control) {
  const renderRow = (row, index) => {
    const labels = h("code", { class: "labels" }, getEstimate().labels?.[row.id]?.join(" "));
    const buttons = renderRowButtons(values, control.name, index, `reference ${index + 1}`, true);
    return renderFileRow(row, control, "file", { seconds: parseNumber(row.start) || 0 }, labels, buttons);
  };
  return renderList(
    values,
    control,
    renderRow,
    renderAddFilesButton(values, control, "file", "+ Images, videos or sounds"),
    renderHint(control.hint),
  );
}

function addRow(values, control, rowValues, focusName) {
  const row = createValues(control.items, rowValues);
  update(() => values[control.name].push(row));
  focusControl(getControlId(row, focusName));
}

export const renderLoras = (values, control) =>
  renderList(
    values,
    control,
    makeFileRowRenderer(values, control, "source", "LoRA", {}),
    renderAddFilesButton(values, control, "source", "+ LoRA file"),
    renderButton("+ LoRA from the Hub", () => addRow(values, control, { source: "" }, "source")),
  );

/** Returns a list of prompts. `onAdd` may change the form, and returns the other values of the new row. */
export const renderPromptList = (values, control, noun, onAdd) =>
  renderList(
    values,
    control,
    (row, index) => [
      h(
        "div",
        { class: "description" },
        renderControl(row, { ...control.items.prompt, label: `${noun} ${index + 2}` }),
      ),
      renderRowButtons(values, control.name, index, `${noun.toLowerCase()} ${index + 2}`),
      control.items.seconds && renderFields(row, [control.items.seconds]),
    ],
    renderButton("+ What happens next", () => addRow(values, control, onAdd(), "prompt"), {
      id: getControlId(values, control.name),
    }),
  );
