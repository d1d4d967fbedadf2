// One example in full: what was asked, the answer token by token, and its choices or samples.

const aside = (text) => html("p", { class: "rl-note" }, text);
const mark = (example) => (example.correct === null ? ["", ""] : example.correct ? ["correct", "✓ "] : ["wrong", "✗ "]);
// An answer of nothing but white space would be invisible.
const answer = (text) => text.trim() || text.replaceAll("\n", "↵").replace(/\s/g, "␣") || "(empty)";
const turn = (role, ...content) => html("p", { class: "rl-text" }, html("small", { class: "rl-role" }, role), ...content);

function smallTable(name, headings, rows) {
  const cells = (tag, texts) => texts.map((text, index) => html(tag, { class: index ? "number" : "text" }, text));
  return html("table", { class: name }, html("tr", {}, ...cells("th", headings)), ...rows.map((texts) => html("tr", {}, ...cells("td", texts))));
}

function describeChoices(choices) {
  const name = (choice) => [answer(choice.text), choice.chosen && "(chosen)", choice.expected && "(expected)"].filter(Boolean).join(" ");
  const rows = choices.map((choice) => [name(choice), twoPlaces(choice.nats), choice.tokens]);
  const nodes = [subheading("The choices"), smallTable("choices", ["Choice", "Cross-entropy, summed", "Tokens"], rows)];
  if (!choices.every((choice) => choice.layers)) return nodes;
  const [colours, dashes] = [["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#1c2127"], ["none", "5 3", "1.5 2.5", "8 2 2 2"]];
  const lines = choices.map((choice, index) => ({ name: name(choice), values: choice.layers, colour: colours[index % 5], dashes: dashes[index % 4] }));
  const highest = Math.max(...choices.flatMap((choice) => choice.layers));
  const top = [0.002, 0.01, 0.1, 0.2, 0.5].find((limit) => highest <= limit) ?? 1;
  const title = "Each choice's probability by layer";
  return [...nodes, subheading(title), lineChart(title, lines, [0, top / 2, top], (share) => share / top, (share) => `${100 * share}%`)];
}

function describeSamples(samples) {
  const rows = samples.map((sample) => [answer(sample.text), sample.cluster, sample.agrees ? "yes" : "no", twoPlaces(sample.nats)]);
  const agreeing = samples.filter((sample) => sample.agrees).length;
  return [
    subheading(`Other answers drawn at random: ${agreeing} of ${samples.length} mean the same as this one`),
    smallTable("samples", ["Sample", "Meaning’s number", "Agrees", "Cross-entropy, summed"], rows),
  ];
}

// Returns the nodes, and among them the answer's tokens and the place for one token's layers.
function describeExample(example, words) {
  const tokens = example.pieces.map((piece) => html("span", { class: "rl-token", style: shade(pieceNats(piece)) }, words[piece.text]));
  const thinking = example.thinking && html("details", {}, html("summary", {}, "Its thinking, which is neither graded nor scored"), html("p", { class: "text" }, example.thinking));
  const text = example.turns
    ? [...example.turns.map(([role, content]) => turn(role, html("span", { class: "rl-prompt" }, content))), turn("assistant", ...tokens)]
    : [html("p", { class: "rl-text" }, html("span", { class: "rl-prompt" }, example.asked ?? example.prompt), ...tokens)];
  const grade = example.correct === null ? "Unlabelled." : example.correct ? "Correct." : "Wrong.";
  const expected = example.expected ? `, and “${answer(example.expected)}” was expected` : "";
  const layers = html("div");
  const nodes = [
    aside(`Example ${example.id} · group ${example.group}`),
    ...text,
    thinking,
    html("p", {}, html("b", { class: mark(example)[0] }, grade), ` The answer is “${answer(example.emitted)}”${expected}.`),
    example.cutOff && html("p", { class: "warning" }, "The reply was cut off by --max-new-tokens."),
    example.cutAt && aside(`Only the first ${example.cutAt} tokens are shown.`),
    tokens.length > 1 && aside(`The mean over its tokens is ${twoPlaces(example.scores[0])} nats. ${TOKEN_HINT}`),
    example.detector && html("p", {}, detectorText(example.detector)),
    ...(example.choices ? describeChoices(example.choices) : []),
    ...(example.samples ? describeSamples(example.samples) : []),
    layers,
  ];
  return { nodes: nodes.filter(Boolean), tokens, layers };
}
