// One example in full: what was asked, the answer token by token, and its choices or samples.
// example_json.py describes an example.

const CHOICE_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#1c2127"];
const CHOICE_DASHES = ["none", "5 3", "1.5 2.5", "8 2 2 2"];
const TURNS_IN_VIEW = 12;

function gradeOf(example) {
  if (example.correct === null) return { word: "Unlabelled", className: "", sign: "" };
  if (example.correct) return { word: "Correct", className: "correct", sign: "✓ " };
  return { word: "Wrong", className: "wrong", sign: "✗ " };
}

// Without the space before it. An answer of nothing but white space would then be invisible.
function answerText(text) {
  if (text === "") return "(empty)";
  return text.trim() || withVisibleSpaces(text.replaceAll("\n", "↵"));
}

// The answer and the expected one. Where only a space tells them apart, it is shown.
function answersToCompare({ emitted, expected, wrongBySpace }) {
  if (!wrongBySpace) return { emitted: answerText(emitted), expected: expected && answerText(expected) };
  const lacksSpace = emitted === emitted.trim();
  return { emitted: withVisibleSpaces(emitted), expected: lacksSpace ? `␣${expected.trim()}` : expected.trim() };
}

// Each row is a list of nodes for its first cell, and then its numbers.
function smallTable(className, [firstHeading, ...headings], rows) {
  const numberCells = (tag, values) => values.map((value) => html(tag, { class: "number" }, value));
  const table = html("table", { class: className }, html("tr", {}, html("th", {}, firstHeading), ...numberCells("th", headings)));
  for (const [text, ...numbers] of rows) {
    table.append(html("tr", {}, html("td", { class: "text" }, ...text), ...numberCells("td", numbers)));
  }
  return table;
}

function choiceName(choice) {
  let name = answerText(choice.text);
  if (choice.chosen) name += " (chosen)";
  if (choice.expected) name += " (expected)";
  return name;
}

// The choice that the final layer favours, and the place among the layers from which it leads.
function findLead(choices) {
  const lastLayer = choices[0].layers.length - 1;
  const highestAt = (layer) => Math.max(...choices.map((choice) => choice.layers[layer]));
  const leader = choices.find((choice) => choice.layers[lastLayer] === highestAt(lastLayer));
  const leadsAt = (layer) => choices.every((choice) => choice === leader || choice.layers[layer] < leader.layers[layer]);
  return { leader, place: firstLayerOfLead(lastLayer, leadsAt) };
}

function choiceChart(label, choices, layers, markedLayer) {
  const lines = choices.map((choice, index) => ({
    name: shortened(choiceName(choice), 60),
    values: choice.layers,
    colour: CHOICE_COLOURS[index % CHOICE_COLOURS.length],
    dashes: CHOICE_DASHES[index % CHOICE_DASHES.length],
  }));
  const highest = Math.max(...choices.flatMap((choice) => choice.layers));
  const top = [0.002, 0.01, 0.1, 0.2, 0.5].find((limit) => highest <= limit) ?? 1;
  const tickText = (share) => `${100 * share}%`;
  return lineChart({ label, lines, layers, ticks: [0, top / 2, top], scale: (share) => share / top, tickText, markedLayer });
}

// `layersElement` shows the chosen choice's `token`, layer by layer.
function describeChoices(choices, token, layersElement) {
  const rows = choices.map((choice) => [foldedText(choiceName(choice)), natsText(choice.nats), choice.tokens]);
  const nodes = [subheading("The choices"), smallTable("choices", ["Choice", "Cross-entropy, summed", "Tokens"], rows)];
  if (!choices.every((choice) => choice.layers)) return nodes;

  const title = "Each choice's probability by layer";
  const { leader, place } = findLead(choices);
  const layer = layersRead(token)[place] ?? null;
  nodes.push(subheading(title), choiceChart(title, choices, layersRead(token), layer));
  if (layer !== null) {
    const link = button("rl-jump", () => goToLayer(layersElement, place), `layer ${layer}`);
    nodes.push(html("p", { class: "lead" }, `“${answerText(leader.text)}” leads the other choices from `, link, " on."));
  }
  return nodes;
}

function describeSamples(samples) {
  const rows = samples.map((sample) => [foldedText(answerText(sample.text)), sample.cluster, sample.agrees ? "yes" : "no", natsText(sample.nats)]);
  const agreeing = samples.filter((sample) => sample.agrees).length;
  return [
    subheading(`Other answers drawn at random: ${agreeing} of ${samples.length} mean the same as this one`),
    smallTable("samples", ["Sample", "Meaning’s number", "Agrees", "Cross-entropy, summed"], rows),
  ];
}

function promptElement(text) {
  return html("span", { class: "rl-prompt" }, ...foldedText(text));
}

function turnElement(role, ...content) {
  return html("p", { class: "rl-text" }, html("small", { class: "rl-role" }, role), ...content);
}

// What was asked, followed by the answer's tokens. Of many turns, all but the first and the latest are folded.
function describeExchange(example, tokenElements) {
  if (!example.turns) {
    return [html("p", { class: "rl-text" }, promptElement(example.inTemplate ?? example.prompt), ...tokenElements)];
  }
  const turns = example.turns.map(([role, content]) => turnElement(role, promptElement(content)));
  const foldedCount = turns.length - TURNS_IN_VIEW;
  if (foldedCount > 1) {
    const folded = turns.splice(1, foldedCount);
    turns.splice(1, 0, html("details", { class: "turns" }, html("summary", {}, `${foldedCount} more turns`), ...folded));
  }
  return [...turns, turnElement("assistant", ...tokenElements)];
}

function describeGrade(example) {
  const grade = gradeOf(example);
  const { emitted, expected } = answersToCompare(example);
  const sentence = html("p", { class: "grade" }, html("b", { class: grade.className }, `${grade.word}.`));
  sentence.append(" The answer is “", ...foldedText(emitted), "”");
  if (expected) sentence.append(", and “", ...foldedText(expected), "” was expected");
  sentence.append(".");
  if (example.wrongBySpace) sentence.append(" They differ by a space, shown as ␣, which exact matching counts.");
  return sentence;
}

// Returns the nodes, and among them the answer's tokens and the place for one token's layers.
function describeExample(example, words) {
  const tokenElements = example.pieces.map((piece) => html("span", { class: "rl-token", style: shade(pieceNats(piece)) }, words[piece.text]));
  const unread = example.unread ? [html("span", { class: "rl-unread" }, example.unread)] : [];
  const layersElement = html("div", { class: "token-details" });

  const nodes = [note(`Example ${example.id} · group ${example.group}`), ...describeExchange(example, [...tokenElements, ...unread])];
  if (example.tokensLeftOut) {
    nodes.push(note(`The page has no room for the answer's last ${thousands(example.tokensLeftOut)} tokens.`));
  }
  if (example.unread) nodes.push(note("Only the answer’s first token is read and scored. The rest has no shade."));
  nodes.push(shadeLegend());
  if (tokenElements.length > 1) {
    const hasInnerLayers = example.pieces[0].tokens[0].nats.length > 1;
    const hint = hasInnerLayers ? TOKEN_HINT : TOKEN_HINT.replace("layers", "alternatives");
    nodes.push(leastCertainButtons(example.pieces, words, tokenElements));
    nodes.push(note(`The mean over its tokens is ${natsText(example.scores[0])} nats. ${hint}`));
  }
  if (example.thinking) {
    const summary = html("summary", {}, "Its thinking, which is neither graded nor scored");
    nodes.push(html("details", { class: "thinking" }, summary, html("p", { class: "text" }, example.thinking)));
  }
  nodes.push(describeGrade(example));
  if (example.cutOff) nodes.push(html("p", { class: "warning" }, "The reply was cut off before its end."));
  if (example.refused) nodes.push(html("p", { class: "warning" }, "The server refused this prompt."));
  if (example.detector) nodes.push(html("p", {}, detectorText(example.detector)));
  if (example.choices) nodes.push(...describeChoices(example.choices, example.pieces[0]?.tokens[0], layersElement));
  if (example.samples) nodes.push(...describeSamples(example.samples));
  nodes.push(layersElement);
  return { nodes, tokenElements, layersElement };
}

function detectorText([probability, flagged]) {
  const text = `Detector: ${percent(probability)} probability of error`;
  if (flagged === null) return `${text}.`;
  return `${text}, ${flagged ? "flagged" : "not flagged"}.`;
}
