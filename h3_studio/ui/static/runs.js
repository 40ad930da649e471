// Runs. A run is one click on Generate or Start. It is saved before it is sent, so that a reload finds its job again.
import { getEstimate, prepareRequest, serializeForm, showErrors } from "./form.js";
import { callServer, config, getZeroGpuHeaders } from "./server.js";
import { createId, setNotice, state, update, view } from "./store.js";

const MAX_GALLERY_ENTRIES = 24;

export const getActiveRun = (tab) => state.runs.find((run) => run.tab === tab && !run.outcome && !run.isCancelled);

/** Returns what determines the picture of shot `index`, apart from its seed. A take is outdated once this changes. */
export function getShotKey(form, index) {
  const { storyboard, music, music_gain, music_start, output_duration, output_size, ...shared } = form;
  const { seed, takes, ...shot } = storyboard[index];
  const previous = shot.transition === "continue" &&
    index > 0 && [storyboard[index - 1].seed, getShotKey(form, index - 1)];
  const text = JSON.stringify([shot, previous, shared, form.canvas || output_size]); // it sets the default canvas
  return [...text].reduce((hash, character) => (Math.imul(hash, 31) + character.codePointAt(0)) | 0, 0);
}

/** Submits the form of `tab`. `overrides` replace serialized values in this request only. */
export function startRun(tab, overrides = {}) {
  if (getActiveRun(tab)) return;
  const run = {
    key: createId(),
    tab,
    form: serializeForm(tab),
    overrides,
    windowSeconds: getEstimate(tab).window_seconds,
  };
  update(() => {
    // A cancelled run may still deliver its finished windows.
    state.runs = [...state.runs.filter((other) => !other.outcome), run];
    for (const other of state.runs) other.isSuperseded ||= other !== run && other.tab === tab;
    view.notices = {};
  });
  followRun(run);
}

export async function cancelRun(run) {
  update(() => (run.isCancelled = true));
  if (run.jobId) await callServer("cancel_job", { job_id: run.jobId });
}

export async function sendPrompt(run) {
  const { prompt } = state.forms.stream;
  const { errors } = await callServer("send_prompt", { job_id: run.jobId, prompt });
  setNotice(
    "stream-prompt",
    errors ? Object.values(errors)[0] : `From the next chunk: ${prompt}`,
    errors ? "error" : "info",
  );
}

const removeRun = (run) => update(() => (state.runs = state.runs.filter((other) => other !== run)));

async function submitRun(run) {
  const [name, data] = run.previousJobId
    ? ["continue_job", { job_id: run.previousJobId }]
    : ["submit_job", { ...(await prepareRequest(run.tab, { ...run.form, ...run.overrides })), key: run.key }];
  const { errors, job_id: jobId } = await callServer(name, data, getZeroGpuHeaders);
  if (errors) {
    removeRun(run);
    return showErrors(run.tab, errors);
  }
  update(() => (run.jobId = jobId));
  if (matchMedia("(max-width: 899px)").matches)
    document.getElementById("result").scrollIntoView({ behavior: "smooth" });
}

function recordTakes(run, shots) {
  const sentShots = run.overrides.storyboard ?? run.form.storyboard;
  shots.forEach(({ seed, url, thumbnail_url: thumbnailUrl }, index) => {
    const { id, seed: sentSeed } = sentShots[index];
    const findShot = (form) => form.storyboard.find((shot) => shot.id === id);
    const shot = findShot(state.forms.storyboard);
    // The server resolves a seed of -1, and a take is found by its seed.
    findShot(run.form).seed = seed;
    if (shot?.seed === sentSeed) shot.seed = seed;
    const shotKey = getShotKey(
      run.form,
      run.form.storyboard.findIndex((shot) => shot.id === id),
    );
    state.takes[`${id} ${seed}`] = { url, thumbnailUrl, shotKey };
    if (shot && !shot.takes.includes(seed)) shot.takes = [...shot.takes, seed].slice(-config.maxTakes);
  });
}

function addResult(run, clip) {
  if ((run.addedUrls ??= []).includes(clip.url)) return;
  run.addedUrls.push(clip.url);
  recordTakes(run, clip.shots);
  const others = state.gallery.filter(({ url }) => !run.replacedUrls?.includes(url));
  state.gallery = [{ ...clip, tab: run.tab, form: run.form }, ...others].slice(0, MAX_GALLERY_ENTRIES);
  if (run.isSuperseded && state.selectedUrl) return;
  state.selectedUrl = clip.url;
  view.playlist = null;
  if (view.liveRunKey !== run.key) view.liveRunKey = null;
}

/** Submits `run` unless it has a job, and polls the job until it ends. */
export async function followRun(run) {
  if (!run.jobId) await submitRun(run);
  if (!run.jobId) return;
  if (run.isCancelled) cancelRun(run);
  for (let progress = {}; !run.outcome;) {
    const { version, preview_index } = progress;
    const status = await callServer("poll_job", {
      job_id: run.jobId,
      version,
      preview_index,
      window_seconds: run.windowSeconds,
    });
    update(() => {
      if (status.stream && !progress.stream && !run.isCancelled) view.liveRunKey = run.key;
      run.outcome = status.errors ? { text: Object.values(status.errors)[0], level: "error" } : status.outcome;
      progress = view.progress[run.key] = { ...progress, ...status, outcome: run.outcome };
      for (const clip of status.clips ?? []) addResult(run, clip);
    });
  }
  update(() => delete getEstimate(run.tab).formKey); // the job has changed what is cached
  if (run.isSuperseded || !run.outcome.text) return removeRun(run);
  // ZeroGPU's token expires during a long job. Without progress since the last one, a fresh token would not help.
  const { part } = view.progress[run.key];
  if (run.outcome.needs_token && !run.isCancelled && part > (run.continuedPart ?? -1))
    continueRun(Object.assign(run, { continuedPart: part }));
}

/** Runs the rest of a job that ZeroGPU refused, on the user's current token. Its results replace the partial ones. */
export function continueRun(run) {
  update(() =>
    Object.assign(run, { outcome: null, previousJobId: run.jobId, jobId: null, replacedUrls: run.addedUrls?.slice() }),
  );
  view.progress[run.key] = { text: "Continuing" };
  followRun(run);
}
