// File values. One is {name, path, kind} once uploaded, {name, isUploading} or {name, error} before, and {name} alone
// if it has to be added again.
import { h } from "./dom.js";
import { callServer, uploadFile } from "./server.js";
import { update, view } from "./store.js";

const MAX_CACHED_PREVIEWS = 200;

/** Starts uploading a browser File, and returns its value, which is completed in place. */
export function startUpload(file) {
  const value = { name: file.name, isUploading: true };
  (async () => {
    const result = await uploadFile(file);
    const { kind, duration } = result.path ? await callServer("probe_file", { file: result }) : {};
    update(() => {
      delete value.isUploading;
      Object.assign(value, result, { kind, duration });
    });
  })();
  return value;
}

/** Returns the data URL of an image or of a video's frame, once it has loaded. `options` are those of preview_file. */
export function getPreviewUrl(file, options = {}) {
  if (!file?.path || !["image", "video"].includes(file.kind)) return null;
  const key = JSON.stringify([file.path, options]);
  if (!view.previews.has(key)) {
    if (view.previews.size >= MAX_CACHED_PREVIEWS) view.previews.delete(view.previews.keys().next().value);
    view.previews.set(key, null);
    callServer("preview_file", { file, ...options }).then(({ url }) => update(() => view.previews.set(key, url)));
  }
  return view.previews.get(key);
}

/** Returns a button that passes the files chosen with it, or dropped on it, to `onFiles`. */
export function renderFileButton({ id, multiple, accept, ...props }, onFiles, ...children) {
  const onchange = ({ target }) => {
    const files = [...target.files];
    target.value = "";
    if (files.length) onFiles(files);
  };
  const ondrop = (event) => {
    event.preventDefault();
    const files = [...event.dataTransfer.files];
    if (files.length) onFiles(multiple ? files : files.slice(0, 1));
  };
  const onclick = () => document.getElementById(`${id}-input`).click();
  return [
    h("button", { id, ...props, onclick, ondrop, ondragover: (event) => event.preventDefault() }, children),
    h("input", { id: `${id}-input`, type: "file", hidden: true, multiple, accept, onchange }),
  ];
}
