// One token's way through the layers, and the alternatives that the model weighed.
// token_json.py describes a piece and a token. `words` holds the texts that they refer to by index.

const TOKEN_HINT = "Point at a token to see its layers. A click pins it, and Esc lets it go. Tab reaches the text, and ← and → move in it.";
const LEAST_CERTAIN_NAMED = 3;

function pieceNats(piece) {
  let sum = 0;
  for (const token of piece.tokens) sum += token.nats.at(-1) ?? Infinity;
  return sum;
}

function shadeLegend() {
  const keys = BANDS.flatMap((band) => [" ", html("span", { style: bandStyle(band) }, band.label)]);
  return html("p", { class: "rl-legend" }, "Probability:", ...keys);
}

// Names a text's least certain tokens. A click on a name is a click on that one of `tokenElements`.
function leastCertainButtons(pieces, words, tokenElements) {
  const ranked = pieces.map((piece, index) => ({ index, nats: pieceNats(piece) })).sort((a, b) => b.nats - a.nats);
  const buttons = ranked.slice(0, LEAST_CERTAIN_NAMED).map(({ index, nats }) => {
    function goToToken() {
      tokenElements[index].focus();
      tokenElements[index].click();
    }
    return button("rl-jump", goToToken, `“${words[pieces[index].text].trim()}” ${probabilityText(nats)}`);
  });
  return html("p", { class: "rl-least-certain" }, "Least certain: ", ...buttons);
}

// The layers that the token's lists are of. A "place" counts within them.
function layersRead(token) {
  return token.layers ?? [...token.nats.keys()];
}

function layerChart(token, markedLayer) {
  const lines = [{ name: "this token", values: token.nats, colour: "#1c2127", dashes: "none" }];
  if (token.expected) lines.push({ name: "the expected token", values: token.expected, colour: "#0072b2", dashes: "5 3" });
  const highest = Math.max(2, ...lines.flatMap((line) => line.values));
  return lineChart({
    label: "Cross-entropy by layer",
    lines,
    layers: layersRead(token),
    ticks: [0, 1, 3, 10, 30, 100, 300].filter((tick) => tick <= highest),
    scale: (nats) => Math.asinh(nats ?? highest) / Math.asinh(highest),
    markedLayer,
  });
}

function layerCells(token, words) {
  const layers = layersRead(token);
  const cells = token.nats.map((nats, place) =>
    html(
      "div",
      { class: token.rank[place] === 1 ? "rl-layer rl-on-top" : "rl-layer", style: shade(nats) },
      html("span", {}, `L${layers[place]}`),
      html("span", { class: "rl-nats" }, natsText(nats)),
      html("span", { class: "rl-word" }, withVisibleSpaces(words[token.top[place]])),
      html("span", { class: "rl-rank" }, `rank ${thousands(token.rank[place])}`),
    ),
  );
  return html("div", { class: "rl-layers" }, ...cells);
}

// Marks a layer among the first cells that `container` shows, and goes there.
function goToLayer(container, place) {
  const cells = [...container.querySelector(".rl-layers").children];
  cells.forEach((cell, index) => cell.setAttribute("aria-current", index === place));
  cells[place].tabIndex = -1;
  cells[place].focus();
}

function alternatives(token, words) {
  const cells = token.alternatives.flatMap(([word, probability]) => [
    html("span", { class: "rl-word" }, withVisibleSpaces(words[word])),
    html("i", { style: `width:${100 * probability}%` }),
    html("small", {}, percent(probability)),
  ]);
  return html("div", { class: "rl-weighed" }, ...cells);
}

function describeToken(token, words) {
  const section = html("div");
  const hasInnerLayers = token.rank.length > 1;
  const settlingPlace = firstLayerOfLead(token.rank.length - 1, (place) => token.rank[place] === 1);
  const settlingLayer = layersRead(token)[settlingPlace] ?? null;
  if (settlingLayer === null || !hasInnerLayers) {
    section.append(html("p", { class: "rl-settling" }, `It has rank ${thousands(token.rank.at(-1))} at the final layer.`));
  } else {
    const link = button("rl-jump", () => goToLayer(section, settlingPlace), `layer ${settlingLayer}`);
    section.append(html("p", { class: "rl-settling" }, "It is the top token from ", link, token.layers ? " on, of the layers that were read." : " on."));
  }
  if (token.alternatives.length) {
    section.append(subheading("What the final layer weighed (␣ is a space)"), alternatives(token, words));
  }
  if (!hasInnerLayers) return section;
  section.append(
    subheading("Cross-entropy by layer, in nats"),
    layerChart(token, settlingLayer),
    subheading("By layer. The word is the layer's top token; the numbers and shade are of the token above"),
    layerCells(token, words),
  );
  return section;
}

function describePiece(piece, words) {
  const nats = pieceNats(piece);
  const count = piece.tokens.length;
  const chip = html("span", { class: "rl-chip", style: shade(nats) }, withVisibleSpaces(words[piece.text]));
  let numbers = ` probability ${probabilityText(nats)}, cross-entropy ${natsText(nats)} nats`;
  if (count > 1) numbers += `, over ${count} tokens`;
  const nodes = [html("p", { "aria-live": "polite" }, chip, numbers)];
  piece.tokens.forEach((token, index) => {
    if (count > 1) nodes.push(subheading(`Token ${index + 1} of ${count}: ${natsText(token.nats.at(-1))} nats`));
    nodes.push(describeToken(token, words));
  });
  return nodes;
}
