// Draws the charts. Each stretches to its figure's width, so its text goes in the caption.

import { count, html, svg } from "./dom.js";

const ROW_PX = 14;
const BAR_PX = 10;
const WIDTH = 1000;
const HEIGHT = 100;

const figure = (left, right, drawing) =>
  html("figure", {}, html("figcaption", {}, html("span", {}, left), html("span", {}, right)), drawing);

const canvas = (height, attributes, ...shapes) =>
  svg("svg", { viewBox: `0 0 ${WIDTH} ${height}`, preserveAspectRatio: "none", role: "img", ...attributes }, ...shapes);

export function meter(share) {
  const bar = html("i");
  bar.style.width = `${share * 100}%`;
  return html("div", { class: "meter" }, bar);
}

/** Draws token positions from left to right. A branch continues its parent's row, or forks into a new one. */
export function prefixTree(title, branches, hasMore) {
  const longest = Math.max(...branches.map(({ start, tokens }) => start + tokens));
  const scale = WIDTH / longest;
  const [rows, shapes] = [[], []];
  let [rowCount, held, served] = [0, 0, 0];
  branches.forEach(({ parent, start, tokens, tier, is_stored: isStored, holders }, index) => {
    const goesOn = index > 0 && parent === index - 1;
    rows.push(goesOn ? rows[parent] : rowCount++);
    held += tokens;
    served += goesOn ? tokens : start + tokens;
    const [x, y, width] = [start * scale, rows[index] * ROW_PX + 2, Math.max(2, tokens * scale - 1)];
    if (!goesOn && parent >= 0)
      shapes.push(svg("line", { x1: x, x2: x, y1: rows[parent] * ROW_PX + 2, y2: y + BAR_PX }));
    const words = `Tokens ${count(start)} to ${count(start + tokens)}, read by ${holders} slots`;
    shapes.push(svg("rect", { x, y, width, height: BAR_PX, class: holders ? "held" : tier }, svg("title", {}, words)));
    if (isStored) shapes.push(svg("rect", { x, y: y + BAR_PX - 3, width, height: 3, class: "disk" }));
  });
  const sequences = `${rowCount} ${hasMore ? "recent " : ""}sequence${rowCount > 1 ? "s" : ""}`;
  const summary = `${sequences}: ${count(served)} tokens, stored as ${count(held)}`;
  const height = rowCount * ROW_PX;
  return figure(
    `${title}${summary}`,
    `longest ${count(longest)}`,
    canvas(height, { height, "aria-label": summary }, ...shapes),
  );
}

function plot(title, values, format, colour, draw) {
  const peak = Math.max(0, ...values);
  const heights = values.map((value) => (peak ? (value / peak) * (HEIGHT - 4) : 0));
  const attributes = { class: colour, "aria-label": `${title}, latest ${format(values.at(-1) ?? 0)}` };
  return figure(title, `peak ${format(peak)}`, canvas(HEIGHT, attributes, ...draw(heights)));
}

export const linePlot = (title, values, format, colour) =>
  plot(title, values, format, colour, (heights) => {
    const points = heights.map((height, index) => `${(index * WIDTH) / (heights.length - 1)},${HEIGHT - 2 - height}`);
    return [svg("polyline", { points: points.join(" ") })];
  });

export const barPlot = (title, values, format, colour) =>
  plot(title, values, format, colour, (heights) => {
    const step = WIDTH / Math.max(20, heights.length);
    return heights.map((height, index) => {
      const place = { x: WIDTH - (heights.length - index) * step, y: HEIGHT - height - 2 };
      return svg("rect", { ...place, width: step * 0.8, height: height + 2 }, svg("title", {}, format(values[index])));
    });
  });
