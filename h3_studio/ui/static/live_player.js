// Plays a stream's segments as they are generated.
import { sleep, toAbsoluteUrl } from "./server.js";

const BUFFER_SECONDS = 30; // buffered on each side of the playhead, because a browser's media buffer is small
const POLL_INTERVAL_MS = 50;
const MediaSourceClass = window.MediaSource ?? window.ManagedMediaSource; // iOS has only the latter
const waitForEvent = (target, name) => new Promise((resolve) => target.addEventListener(name, resolve, { once: true }));

/** Returns the byte length of a fragmented mp4's header, and the MIME type with its H.264 profile and level. */
function parseHeader(bytes) {
  const view = new DataView(bytes.buffer);
  const readText = (start, end) => String.fromCharCode(...bytes.subarray(start, end));
  let headerLength = 0;
  while (readText(headerLength + 4, headerLength + 8) !== "moof") headerLength += view.getUint32(headerLength);
  const profileLevel = view.getUint32(readText(0, headerLength).indexOf("avcC") + 4) & 0xffffff;
  return { headerLength, mimeType: `video/mp4; codecs="avc1.${profileLevel.toString(16).padStart(6, "0")},mp4a.40.2"` };
}

async function fetchSegment(latestUrl, index, retryCount = 10) {
  const url = latestUrl.replace(/\d+(?=\.mp4$)/, String(index).padStart(5, "0"));
  const response = await fetch(toAbsoluteUrl(url)).catch(() => null);
  if (response?.ok) return new Uint8Array(await response.arrayBuffer());
  if (!retryCount || response?.status === 404) throw new Error(`segment ${index} is missing`);
  await sleep(1000);
  return fetchSegment(latestUrl, index, retryCount - 1);
}

async function startPlayback(video, onMuted) {
  const error = await video.play().catch((error) => error);
  if (error?.name !== "NotAllowedError" || video.muted) return;
  video.muted = true;
  onMuted();
  startPlayback(video, onMuted);
}

/**
 * Appends the segments in order to one SourceBuffer, which the browser plays without gaps and stalls on underrun.
 * `getProgress()` returns the job's latest status. Rejects if the browser cannot play them.
 */
export async function playSegments(video, getProgress, onMuted) {
  const source = new MediaSourceClass();
  video.src = URL.createObjectURL(source);
  await waitForEvent(source, "sourceopen");
  URL.revokeObjectURL(video.src);
  let buffer;
  const getSecondsAhead = () =>
    buffer?.buffered.length ? buffer.buffered.end(buffer.buffered.length - 1) - video.currentTime : 0;
  for (let index = 0; video.isConnected;) {
    const { stream, outcome } = getProgress();
    if (index >= stream.segment_count && outcome) return source.endOfStream();
    if (index >= stream.segment_count || getSecondsAhead() > BUFFER_SECONDS) {
      await sleep(POLL_INTERVAL_MS);
      continue;
    }
    const bytes = await fetchSegment(stream.latest_url, index);
    const { headerLength, mimeType } = parseHeader(bytes);
    buffer ??= source.addSourceBuffer(mimeType);
    buffer.appendBuffer(bytes.subarray(index ? headerLength : 0));
    await waitForEvent(buffer, "updateend");
    if (!index++) startPlayback(video, onMuted);
    if (video.currentTime - buffer.buffered.start(0) > 2 * BUFFER_SECONDS) {
      buffer.remove(0, video.currentTime - BUFFER_SECONDS);
      await waitForEvent(buffer, "updateend");
      source.setLiveSeekableRange(buffer.buffered.start(0), video.currentTime);
    }
  }
}
