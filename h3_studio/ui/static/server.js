// Calls the functions of handlers.py. Gradio's own client is not used, because it reloads the page when its
// connection drops.
const RETRY_DELAY_MS = 1000;
const ZEROGPU_HOST_ORIGIN = "https://huggingface.co";

/** What page.py passes to the page. */
export const config = {};

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
export const toAbsoluteUrl = (url) => window.gradio_config.root + url;
export const connection = Object.assign(new EventTarget(), { isLost: false });

function setConnectionLost(isLost) {
  if (isLost === connection.isLost) return;
  connection.isLost = isLost;
  connection.dispatchEvent(new Event("change"));
}

/** Returns the headers with the user's current ZeroGPU token, by the handshake that Gradio's client uses. */
export function getZeroGpuHeaders() {
  if (!window.supports_zerogpu_headers) return {};
  const { port1, port2 } = new MessageChannel();
  window.parent.postMessage("zerogpu-headers", ZEROGPU_HOST_ORIGIN, [port2]);
  return new Promise((resolve) => (port1.onmessage = ({ data }) => resolve(data)));
}

/** Returns the function's result, or {errors}. Retries while the server is unreachable, so calls must be idempotent. */
export async function callServer(name, data, getHeaders = () => ({})) {
  const body = JSON.stringify(data);
  for (;;) {
    try {
      const headers = { ...(await getHeaders()), "Content-Type": "application/json" };
      const response = await fetch(toAbsoluteUrl(`/studio/calls/${name}`), { method: "POST", headers, body });
      if (![502, 503, 504].includes(response.status)) {
        const message = `The server answered with status ${response.status}; reload the page and try again.`;
        const result = response.ok ? await response.json() : { errors: { "": message } };
        setConnectionLost(false);
        return result;
      }
    } catch {} // a network error
    setConnectionLost(true);
    await sleep(RETRY_DELAY_MS);
  }
}

/** Returns {path}, or {error}. */
export async function uploadFile(file) {
  if (file.size > config.maxUploadMb * 2 ** 20) {
    return { error: `${file.name} is over the limit of ${config.maxUploadMb} MB; use a smaller file.` };
  }
  const body = new FormData();
  body.append("files", file);
  try {
    const response = await fetch(toAbsoluteUrl("/gradio_api/upload"), { method: "POST", body });
    if (response.ok) return { path: (await response.json())[0] };
    const reason = await response.json().then(
      ({ error }) => error?.message,
      () => null,
    );
    return { error: reason ?? `${file.name} could not be uploaded (status ${response.status}); add it again.` };
  } catch {
    return { error: `The connection was lost while ${file.name} was uploading; add it again.` };
  }
}
