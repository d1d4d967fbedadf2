// A small chart of lines through the layers.

const CHART = { width: 406, height: 128, left: 36, right: 10, top: 8, bottom: 18 };
const MAX_LAYER_TICKS = 12;

// Each of `lines` is {name, values, colour, dashes}, with a value for each of `layers`.
// `scale` maps a value to a height from 0 to 1. `markedLayer` gets a vertical line.
function lineChart({ label, lines, layers, ticks, scale, tickText = String, markedLayer = null }) {
  const { width, height, left, right, top, bottom } = CHART;
  const lastLayer = Math.max(layers.at(-1), 1);
  const x = (layer) => left + ((width - left - right) * layer) / lastLayer;
  const y = (value) => height - bottom - (height - top - bottom) * scale(value);
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label });

  for (const tick of ticks) {
    chart.append(
      svg("line", { x1: left, x2: width - right, y1: y(tick), y2: y(tick), stroke: "#e3e6ea" }),
      svg("text", { x: left - 6, y: y(tick) + 3.5, "text-anchor": "end" }, tickText(tick)),
    );
  }
  const layerStep = [1, 2, 4, 5, 10, 20, 50].find((step) => lastLayer / step <= MAX_LAYER_TICKS) ?? 100;
  for (let layer = 0; layer <= lastLayer; layer += layerStep) {
    chart.append(svg("text", { x: x(layer), y: height - 3, "text-anchor": "middle" }, layer));
  }
  if (markedLayer !== null) {
    chart.append(svg("line", { x1: x(markedLayer), x2: x(markedLayer), y1: top, y2: height - bottom, stroke: "#aab1ba" }));
  }

  const legend = html("div");
  for (const { name, values, colour, dashes } of lines) {
    const pen = { fill: "none", stroke: colour, "stroke-width": 1.8, "stroke-linejoin": "round", "stroke-dasharray": dashes };
    const points = values.map((value, place) => `${x(layers[place])},${y(value)}`).join(" ");
    chart.append(svg("polyline", { points, ...pen }));
    const swatch = svg("svg", { width: 22, height: 8 }, svg("line", { x2: 22, y1: 4, y2: 4, ...pen }));
    legend.append(html("span", {}, swatch, ` ${name}`));
  }
  return html("div", { class: "rl-chart" }, chart, legend);
}
