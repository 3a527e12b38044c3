// Panning and zooming the page's picture. This runs before page.js, as part of one script.
"use strict";

const SMALLEST_LEGIBLE_SCALE = 0.7;

const canvas = document.getElementById("canvas");
const svg = canvas.querySelector("svg");
const whole = { width: svg.viewBox.baseVal.width, height: svg.viewBox.baseVal.height };
// The point at the centre of the canvas, and the pixels to a unit of the picture.
const camera = { x: 0, y: 0, scale: 1, fitted: true };
const scaleThatFits = () =>
  Math.min(canvas.clientWidth / whole.width, canvas.clientHeight / whole.height, 1.5) || 1;

function look() {
  if (camera.fitted) {
    Object.assign(camera, { x: whole.width / 2, y: whole.height / 2, scale: scaleThatFits() });
  }
  const [width, height] = [canvas.clientWidth / camera.scale, canvas.clientHeight / camera.scale];
  svg.setAttribute("viewBox", [camera.x - width / 2, camera.y - height / 2, width, height].join(" "));
}

function fit() {
  camera.fitted = true;
  look();
}

function pan(right, down) {
  camera.x += right / camera.scale;
  camera.y += down / camera.scale;
  camera.fitted = false;
  look();
}

function centreOf(element) {
  const box = element.getBoundingClientRect();
  return { x: box.x + box.width / 2, y: box.y + box.height / 2 };
}

function zoom(factor, around = centreOf(canvas)) {
  const centre = centreOf(canvas);
  pan(around.x - centre.x, around.y - centre.y);
  camera.scale = Math.min(Math.max(camera.scale * factor, scaleThatFits() / 2), 6);
  pan(centre.x - around.x, centre.y - around.y);
}

function reveal(card) {
  look();
  const [box, frame] = [card.node, canvas].map((each) => each.getBoundingClientRect());
  const outside = (low, high) => Math.min(box[low] - frame[low], 0) || Math.max(box[high] - frame[high], 0);
  const [right, down] = [outside("left", "right"), outside("top", "bottom")];
  if (right || down) pan(right + Math.sign(right) * 40, down + Math.sign(down) * 40);
}

/** Like `reveal`, and near enough to read. */
function enlarge(card) {
  if (camera.scale < SMALLEST_LEGIBLE_SCALE) zoom(1 / camera.scale, centreOf(card.node));
  reveal(card);
}

const pointers = new Map();
let travelled = 0;

canvas.addEventListener("pointerdown", (event) => {
  if (event.button === 0) pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
  travelled = 0;
});
addEventListener("pointermove", (event) => {
  const before = pointers.get(event.pointerId);
  if (!before) return;
  const now = { x: event.clientX, y: event.clientY };
  const distance = (from, to) => Math.hypot(from.x - to.x, from.y - to.y);
  const otherFinger = [...pointers.values()].find((each) => each !== before);
  pointers.set(event.pointerId, now);
  travelled += distance(before, now);
  if (otherFinger) zoom(distance(now, otherFinger) / (distance(before, otherFinger) || 1), otherFinger);
  else pan(before.x - now.x, before.y - now.y);
});
for (const type of ["pointerup", "pointercancel"]) {
  addEventListener(type, (event) => pointers.delete(event.pointerId));
}
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
  zoom(Math.exp(-pixels * (event.ctrlKey ? 0.01 : 0.002)), { x: event.clientX, y: event.clientY });
}, { passive: false });
new ResizeObserver(look).observe(canvas);
