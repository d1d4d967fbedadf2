// One token's way through the layers, and the alternatives that the model weighed.

const TOKEN_HINT = "Point at a token to see its layers. A click pins it, and Esc lets it go. Tab reaches the text, and ← and → move in it.";

// The arguments that choose a token which an address names, or else the first.
const tokenNamed = (name, tokens) => (/^\d+$/.test(name) && tokens[Number(name)] ? [Number(name), true] : [0]);

const pieceNats = (piece) => piece.tokens.reduce((sum, token) => sum + (token.nats.at(-1) ?? Infinity), 0);

function detectorText([probability, flagged]) {
  const flag = flagged === null ? "" : flagged ? ", flagged" : ", not flagged";
  return `Detector: ${percent(probability)} probability of error${flag}.`;
}

// Lines through the layers, each {name, values, colour, dashes}. `scale` maps a value to 0 to 1.
function lineChart(label, lines, ticks, scale, tickText = String) {
  const [width, height, left, right, top, bottom] = [406, 128, 36, 10, 8, 18];
  const last = Math.max(lines[0].values.length - 1, 1);
  const x = (layer) => left + ((width - left - right) * layer) / last;
  const y = (value) => height - bottom - (height - top - bottom) * scale(value);
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label });
  for (const tick of ticks) {
    chart.append(
      svg("line", { x1: left, x2: width - right, y1: y(tick), y2: y(tick), stroke: "#e3e6ea" }),
      svg("text", { x: left - 6, y: y(tick) + 3.5, "text-anchor": "end" }, tickText(tick)),
    );
  }
  const step = [1, 2, 4, 5, 10, 20, 50].find((size) => last / size <= 12) ?? 100;
  for (let layer = 0; layer <= last; layer += step) {
    chart.append(svg("text", { x: x(layer), y: height - 3, "text-anchor": "middle" }, layer));
  }
  const keys = lines.map(({ name, values, colour, dashes }) => {
    const pen = { fill: "none", stroke: colour, "stroke-width": 1.8, "stroke-linejoin": "round", "stroke-dasharray": dashes };
    chart.append(svg("polyline", { points: values.map((value, layer) => `${x(layer)},${y(value)}`).join(" "), ...pen }));
    return html("span", {}, svg("svg", { width: 22, height: 8 }, svg("line", { x2: 22, y1: 4, y2: 4, ...pen })), ` ${name}`);
  });
  return html("div", { class: "rl-chart" }, chart, html("div", {}, ...keys));
}

function layerChart(token) {
  const highest = Math.max(2, ...token.nats, ...(token.expected ?? []));
  const lines = [{ name: "this token", values: token.nats, colour: "#1c2127", dashes: "none" }];
  if (token.expected) lines.push({ name: "the expected token", values: token.expected, colour: "#0072b2", dashes: "5 3" });
  const ticks = [0, 1, 3, 10, 30, 100, 300].filter((tick) => tick <= highest);
  return lineChart("Cross-entropy by layer", lines, ticks, (nats) => Math.asinh(nats ?? highest) / Math.asinh(highest));
}

function layerCells(token, words) {
  const cells = token.nats.map((nats, layer) =>
    html(
      "div",
      { class: token.rank[layer] === 1 ? "rl-layer rl-on-top" : "rl-layer", style: shade(nats) },
      html("span", {}, `L${layer}`),
      html("span", { class: "rl-nats" }, twoPlaces(nats)),
      html("span", { class: "rl-word" }, words[token.top[layer]]),
      html("span", { class: "rl-rank" }, `rank ${thousands(token.rank[layer])}`),
    ),
  );
  return html("div", { class: "rl-layers" }, ...cells);
}

function alternatives(token, words) {
  const cells = token.weighed.flatMap(([word, probability]) => [
    html("span", { class: "rl-word" }, words[word]),
    html("i", { style: `width:${100 * probability}%` }),
    html("small", {}, percent(probability)),
  ]);
  return html("div", { class: "rl-weighed" }, ...cells);
}

const subheading = (text) => html("p", { class: "rl-heading" }, text);

function describePiece(piece, words) {
  const nats = pieceNats(piece);
  const parts = piece.tokens.length;
  const nodes = [
    html(
      "p",
      { "aria-live": "polite" },
      html("span", { class: "rl-chip", style: shade(nats) }, words[piece.text].trim()),
      ` probability ${percent(Math.exp(-nats))}, cross-entropy ${twoPlaces(nats)} nats`,
      parts > 1 ? `, over ${parts} tokens` : null,
    ),
  ];
  piece.tokens.forEach((token, index) => {
    if (parts > 1) nodes.push(subheading(`Token ${index + 1} of ${parts}: ${twoPlaces(token.nats.at(-1))} nats`));
    if (token.detector) nodes.push(html("p", {}, detectorText(token.detector)));
    if (token.weighed.length) nodes.push(subheading("What the final layer weighed"), alternatives(token, words));
    nodes.push(subheading("Cross-entropy by layer, in nats"), layerChart(token));
    nodes.push(subheading("Each layer's top token, with this token's cross-entropy and rank"), layerCells(token, words));
  });
  return nodes;
}
