// The painted region of a retake: {width, height, strokes}, each stroke a list of [x, y] in those pixels. One function
// draws both the overlay and the mask that is sent.
import { h } from "./dom.js";
import { uploadFile } from "./server.js";
import { update } from "./store.js";

const BRUSH_FRACTION = 0.1; // of the longer side
const KEY_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_STEP = 0.04;
const keyboardCursor = [0.5, 0.5]; // as fractions of the frame

function drawStrokes(context, { width, height, strokes }, color) {
  const lineWidth = BRUSH_FRACTION * Math.max(width, height);
  Object.assign(context, { lineWidth, lineCap: "round", lineJoin: "round", strokeStyle: color });
  for (const points of strokes) {
    context.beginPath();
    context.moveTo(points[0][0], points[0][1] + 0.01); // a line of length 0 is not drawn
    for (const point of points) context.lineTo(...point);
    context.stroke();
  }
}

/** Uploads `region` as a white-on-black image, and returns its file value. */
export async function uploadRegion(region) {
  const context = new OffscreenCanvas(region.width, region.height).getContext("2d");
  context.fillRect(0, 0, region.width, region.height);
  drawStrokes(context, region, "white");
  const file = new File([await context.canvas.convertToBlob()], "region.png");
  return { name: file.name, ...(await uploadFile(file)) };
}

/** Returns the frame at `frameUrl`, on which the user paints `form.mask`. `maskUrl` shows an uploaded mask instead. */
export function renderBrush(form, frameUrl, maskUrl) {
  const addPoint = (canvas, [x, y], isNewStroke) => {
    const { naturalWidth: width, naturalHeight: height } = canvas.parentElement.querySelector("img");
    if (!width) return;
    update(() => {
      if (!form.mask?.strokes) form.mask = { width, height, strokes: [] };
      if (isNewStroke || !form.mask.strokes.length) form.mask.strokes.push([]);
      form.mask.strokes.at(-1).push([Math.round(x * form.mask.width), Math.round(y * form.mask.height)]);
    });
  };
  const addPointerPoint = ({ target, offsetX, offsetY }, isNewStroke) =>
    addPoint(target, [offsetX / target.clientWidth, offsetY / target.clientHeight], isNewStroke);
  const canvasProps = {
    id: "brush",
    tabindex: 0,
    role: "application",
    "aria-label": "Region. The arrow keys move the brush, and Space or Shift with an arrow key paints.",
    onpointerdown(event) {
      event.target.setPointerCapture(event.pointerId);
      addPointerPoint(event, true);
    },
    onpointermove: (event) => event.target.hasPointerCapture(event.pointerId) && addPointerPoint(event, false),
    onkeydown(event) {
      const direction = KEY_DIRECTIONS[event.key];
      if (!direction && event.key !== " ") return;
      event.preventDefault();
      direction?.forEach(
        (sign, axis) => (keyboardCursor[axis] = Math.min(1, Math.max(0, keyboardCursor[axis] + sign * KEY_STEP))),
      );
      if (!direction || event.shiftKey) addPoint(event.target, keyboardCursor, true);
      update();
    },
    onrender(canvas) {
      const region = form.mask?.strokes ? form.mask : { width: 1, height: 1, strokes: [] };
      Object.assign(canvas, { width: region.width, height: region.height }); // also clears it
      drawStrokes(canvas.getContext("2d"), region, "#fff");
    },
  };
  return h(
    "div",
    { class: "brush" },
    h("img", { alt: "A frame of the video", src: frameUrl }),
    maskUrl && h("img", { class: "mask", alt: "The uploaded region", src: maskUrl }),
    h("canvas", canvasProps),
    h("span", { class: "cursor", style: `left: ${100 * keyboardCursor[0]}%; top: ${100 * keyboardCursor[1]}%` }),
  );
}
