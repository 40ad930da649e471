// Renders the controls that controls.py describes. Each reads and writes `values[control.name]`, and nothing else.
import { h } from "./dom.js";
import { getPreviewUrl, renderFileButton, startUpload } from "./files.js";
import { getErrors, isShown } from "./form.js";
import { state, update, view } from "./store.js";

export const getControlId = (values, name) => `${values.id}-${name}`;
export const renderButton = (text, onclick, props = {}) => h("button", { onclick, ...props }, text);
export const renderHint = (text) => text && h("p", { class: "hint" }, text);
export const renderMessage = (text, level, props = {}) => text && h("p", { class: `message ${level}`, ...props }, text);

export function renderNotice(scope) {
  const { text, level, onRevert } = view.notices[scope] || {};
  const revertButton = onRevert && renderButton("Go back", onRevert, { class: "link" });
  return h(
    "div",
    { id: `${scope}-notice`, class: "notice", role: "status" },
    renderMessage(text && [text, " ", revertButton], level),
  );
}

export const renderError = (id) => renderMessage(getErrors()[id], "error", { id: `${id}-error`, role: "alert" });
const getErrorProps = (id) => (id in getErrors() ? { "aria-invalid": true, "aria-describedby": `${id}-error` } : {});

/** Wraps a click handler so that the second click of a double click, which lands on the next row, is ignored. */
export const ignoreDoubleClick = (handler) => (event) => event.detail > 1 || handler(event);

export function renderTextInput(values, control, props = {}) {
  const id = getControlId(values, control.name);
  const oninput = ({ target }) => update(() => (values[control.name] = target.value));
  const common = { id, value: values[control.name], placeholder: control.placeholder, oninput, ...getErrorProps(id) };
  if (control.kind === "prompt") return h("textarea", { ...common, rows: 2, ...props });
  // A number input would alter or discard what was typed, and round a seed above 2^53.
  return h("input", { ...common, type: "text", inputmode: control.input_mode, autocomplete: "off", ...props });
}

function renderSelect(values, { name, choices }) {
  const id = getControlId(values, name);
  const onchange = ({ target }) => update(() => (values[name] = choices[target.selectedIndex][0]));
  const options = choices.map(([value, label]) => h("option", { selected: value === values[name] }, label));
  return h("select", { id, onchange, ...getErrorProps(id) }, options);
}

export function renderCheckbox(id, label, checked, onChange) {
  const onchange = ({ target }) => onChange(target.checked);
  return h("label", { class: "checkbox" }, h("input", { id, type: "checkbox", checked, onchange }), label);
}

/** Returns a radio group. Each of `options` is {label, checked, onSelect, disabled}, where `label` may be nodes. */
export function renderRadioGroup(id, label, options, className = "chips") {
  const renderOption = ({ label, checked, disabled, onSelect }) =>
    h("label", {}, h("input", { type: "radio", name: id, checked, disabled, onchange: () => update(onSelect) }), label);
  return h(
    "div",
    { id, class: className, role: "radiogroup", "aria-label": label, tabindex: -1 },
    options.map(renderOption),
  );
}

/** Returns the file's thumbnail as a button that chooses another file. `previewOptions` select its crop or its frame. */
export function renderFileTile(values, control, previewOptions, onChange) {
  const [id, file] = [getControlId(values, control.name), values[control.name]];
  const url = getPreviewUrl(file, previewOptions);
  const placeholder = file?.isUploading ? "…" : file?.kind === "audio" ? "♪" : file?.path ? "✓" : "+";
  const props = { id, class: `tile ${file?.path ? "filled" : ""}`, ...getErrorProps(id) };
  const setFile = ([chosen]) =>
    update(() => {
      values[control.name] = startUpload(chosen);
      onChange?.();
    });
  props["aria-label"] = file?.path ? `${control.label}: replace ${file.name}` : `${control.label}: choose a file`;
  return renderFileButton(props, setFile, url ? h("img", { alt: "", src: url }) : h("span", {}, placeholder));
}

export const getFileCaption = (file) =>
  file.isUploading ? `Uploading ${file.name}` : file.name || "File not added yet";

export function renderFileControl(values, control, previewOptions, onChange) {
  if (!isShown(values, control.name)) return null;
  const [id, file] = [getControlId(values, control.name), values[control.name]];
  const removeFile = () => {
    document.getElementById(id).focus();
    update(() => {
      values[control.name] = null;
      onChange?.();
    });
  };
  const caption = file
    ? h("span", { class: "name" }, getFileCaption(file))
    : h("span", { class: "hint" }, control.hint);
  return h(
    "div",
    { key: id, class: "file" },
    renderFileTile(values, control, previewOptions, onChange),
    h("label", { for: id }, h("strong", {}, control.label), caption),
    file && renderButton("✕", removeFile, { class: "icon", "aria-label": `Remove ${control.label}` }),
    renderError(id),
  );
}

/** Returns any control but a list, with its label, hint and error. */
export function renderControl(values, control, props) {
  if (!control || !isShown(values, control.name)) return null;
  if (control.kind === "file") return renderFileControl(values, control);
  const id = getControlId(values, control.name);
  const input =
    control.kind === "boolean"
      ? renderCheckbox(id, control.label, values[control.name], (checked) =>
          update(() => (values[control.name] = checked)),
        )
      : [
          h("label", { for: id }, control.label),
          control.kind === "choice" ? renderSelect(values, control) : renderTextInput(values, control, props),
        ];
  return h("div", { key: id, class: `field ${control.kind}` }, input, renderHint(control.hint), renderError(id));
}

export const renderFields = (values, controls) =>
  h(
    "div",
    { class: "fields" },
    controls.map((control) => renderControl(values, control)),
  );

function summarizeValue(values, { name, label, kind, choices, default: defaultValue }) {
  const value = values[name];
  if (!isShown(values, name) || JSON.stringify(value) === JSON.stringify(defaultValue)) return null;
  if (kind === "list") return `${value.length} ${value.length > 1 ? label : label.slice(0, -1)}`;
  if (kind === "file" || kind === "boolean") return label;
  return `${label}: ${kind === "choice" ? choices.find(([choice]) => choice === value)?.[1] : value}`;
}

/** Returns a collapsible section. Its header lists those of `controls` that are set, so that none is sent unseen. */
export function renderSection(values, title, controls, ...children) {
  const id = getControlId(values, title.toLowerCase().replaceAll(" ", "_") + "_section");
  const summary = controls
    .map((control) => control && summarizeValue(values, control))
    .filter(Boolean)
    .join(" · ");
  const ontoggle = ({ target }) => update(() => (state.openSections[id] = target.open));
  const onmount = (element) => (element.open = Boolean(state.openSections[id]));
  return h(
    "details",
    { id, ontoggle, onmount },
    h("summary", {}, h("strong", {}, title), h("span", {}, summary)),
    h("div", { class: "stack" }, children),
  );
}
