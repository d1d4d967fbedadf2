// One token's way through the layers, and the alternatives that the model weighed.

const pieceNats = (piece) => piece.tokens.reduce((sum, token) => sum + (token.nats.at(-1) ?? Infinity), 0);

function detectorText([probability, flagged]) {
  const flag = flagged === null ? "" : flagged ? ", flagged" : ", not flagged";
  return `Detector: ${percent(probability)} probability of error${flag}.`;
}

function layerChart(token) {
  const [width, height, left, right, top, bottom] = [406, 140, 30, 10, 20, 18];
  const last = Math.max(token.nats.length - 1, 1);
  const highest = Math.max(2, ...token.nats, ...(token.expected ?? []));
  const x = (layer) => left + ((width - left - right) * layer) / last;
  const y = (nats) => height - bottom - ((height - top - bottom) * Math.asinh(nats ?? highest)) / Math.asinh(highest);
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Cross-entropy by layer" });
  for (const nats of [0, 1, 3, 10, 30, 100, 300].filter((tick) => tick <= highest)) {
    chart.append(
      svg("line", { x1: left, x2: width - right, y1: y(nats), y2: y(nats), stroke: "#e3e6ea" }),
      svg("text", { x: left - 6, y: y(nats) + 3.5, "text-anchor": "end" }, nats),
    );
  }
  const step = [1, 2, 4, 5, 10, 20, 50].find((size) => last / size <= 12) ?? 100;
  for (let layer = 0; layer <= last; layer += step) {
    chart.append(svg("text", { x: x(layer), y: height - 3, "text-anchor": "middle" }, layer));
  }
  const lines = [["emitted token", token.nats, { stroke: "#1c2127" }]];
  if (token.expected) lines.push(["expected token", token.expected, { stroke: "#0072b2", "stroke-dasharray": "5 3" }]);
  lines.forEach(([name, values, style], index) => {
    const pen = { fill: "none", "stroke-width": 1.8, "stroke-linejoin": "round", ...style };
    const key = width - 112 * (lines.length - index);
    chart.append(
      svg("polyline", { points: values.map((nats, layer) => `${x(layer)},${y(nats)}`).join(" "), ...pen }),
      svg("line", { x1: key, x2: key + 20, y1: 7, y2: 7, ...pen }),
      svg("text", { x: key + 25, y: 10.5 }, name),
    );
  });
  return chart;
}

function layerCells(token, words) {
  const cells = token.nats.map((nats, layer) => {
    const [word, rank] = [words[token.top[layer]], token.rank[layer]];
    const title = `Layer ${layer}: top token “${word}”. The emitted token has rank ${thousands(rank)}.`;
    return html(
      "div",
      { class: rank === 1 ? "rl-layer rl-on-top" : "rl-layer", style: shade(nats), title },
      html("span", {}, `L${layer}`),
      html("span", { class: "rl-nats" }, twoPlaces(nats)),
      html("span", { class: "rl-word" }, word),
    );
  });
  return html("div", { class: "rl-layers" }, ...cells);
}

function alternatives(token, words) {
  const cells = token.weighed.flatMap(([word, probability]) => [
    html("span", { class: "rl-word", title: words[word] }, words[word]),
    html("i", { style: `width:${100 * probability}%` }),
    html("small", {}, percent(probability)),
  ]);
  return html("div", { class: "rl-weighed" }, ...cells);
}

function describePiece(piece, words) {
  const nats = pieceNats(piece);
  const parts = piece.tokens.length;
  const heading = (text) => html("p", { class: "rl-heading" }, text);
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
    if (parts > 1) nodes.push(heading(`Token ${index + 1} of ${parts}: ${twoPlaces(token.nats.at(-1))} nats`));
    if (token.detector) nodes.push(html("p", {}, detectorText(token.detector)));
    if (token.weighed.length) nodes.push(heading("What the final layer weighed"), alternatives(token, words));
    nodes.push(heading("Cross-entropy by layer, in nats"), layerChart(token));
    nodes.push(heading("Top token, and the emitted token's cross-entropy"), layerCells(token, words));
  });
  return nodes;
}
