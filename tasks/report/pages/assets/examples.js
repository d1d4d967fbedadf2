// A run's examples: the slider, the list that can be searched, filtered and sorted, and the chosen one.

const ROWS = 15;
const byId = (id) => document.getElementById(id);
const { examples, sliders, words } = JSON.parse(byId("examples").dataset.examples);
const hasDetector = document.querySelector('[data-sort="detector"]') !== null;
const view = { sort: "id", direction: 1, page: 0, chosen: null };

const slider = () => sliders[byId("score").selectedIndex];
const scoreOf = (example) => example.scores[byId("score").selectedIndex];
const isKept = (example) => scoreOf(example) <= slider().thresholds[byId("threshold").value];

const FILTERS = {
  all: () => true,
  correct: (example) => !example.wrong,
  wrong: (example) => example.wrong,
  confidentlyWrong: (example) => example.wrong && isKept(example),
  unsureButRight: (example) => !example.wrong && !isKept(example),
  flagged: (example) => example.detector?.[1] === true,
};
const FILTER_ORDER = { confidentlyWrong: 1, unsureButRight: -1 }; // the most striking first

function sortKey(example) {
  if (view.sort === "score") return scoreOf(example);
  if (view.sort === "detector") return example.detector?.[0] ?? -1;
  return view.sort === "id" ? example.id : example[view.sort].trim().toLowerCase();
}

function matching() {
  const query = byId("search").value.trim().toLowerCase();
  const found = (example) =>
    [example.prompt, example.emitted, example.expected, example.group].some((text) => text.toLowerCase().includes(query));
  return examples
    .filter((example) => FILTERS[byId("filter").value](example) && found(example))
    .map((example) => [sortKey(example), example])
    .sort(([a], [b]) => view.direction * ((a > b) - (a < b)))
    .map(([, example]) => example);
}

function clipped(text, keepEnd = false) {
  const characters = [...text];
  if (characters.length <= 90) return text;
  return keepEnd ? `…${characters.slice(-90).join("")}` : `${characters.slice(0, 90).join("")}…`;
}

// An answer of nothing but white space would be invisible.
const answer = (text) => text.trim() || text.replaceAll("\n", "↵").replace(/\s/g, "␣");

function row(example) {
  const [probability, flagged] = example.detector ?? [];
  const detector = example.detector ? `${flagged ? "⚑ " : ""}${percent(probability)}` : "–";
  const score = byId("score").selectedIndex ? {} : { style: shade(scoreOf(example)) };
  const node = html(
    "tr",
    { tabindex: 0, "aria-current": example === view.chosen },
    html("td", { class: "number" }, example.id),
    html("td", {}, clipped(example.prompt, true)),
    html("td", { class: example.wrong ? "wrong" : "correct" }, example.wrong ? "✗ " : "✓ ", clipped(answer(example.emitted))),
    html("td", {}, clipped(example.expected)),
    html("td", { class: "number", ...score }, scoreOf(example).toFixed(3)),
    hasDetector ? html("td", { class: "number" }, detector) : null,
  );
  function choose() {
    for (const other of node.parentNode.children) other.setAttribute("aria-current", other === node);
    showExample(example);
  }
  node.addEventListener("focus", choose);
  node.addEventListener("click", () => {
    const panel = byId("example");
    if (panel.getBoundingClientRect().top > innerHeight - 100) panel.scrollIntoView({ block: "nearest" });
  });
  node.addEventListener("keydown", (event) => {
    const next = { ArrowUp: node.previousSibling, ArrowDown: node.nextSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
  return node;
}

function showList(page = 0) {
  const found = matching();
  const [start, end] = [page * ROWS, Math.min((page + 1) * ROWS, found.length)];
  const shown = found.slice(start, end);
  view.page = page;
  if (!shown.includes(view.chosen)) showExample(shown[0]);
  document.querySelector("#list tbody").replaceChildren(...shown.map(row));
  byId("count").textContent = found.length
    ? `${thousands(start + 1)}–${thousands(end)} of ${thousands(found.length)}`
    : "No example matches.";
  byId("previous").disabled = page === 0;
  byId("next").disabled = end >= found.length;
  for (const button of document.querySelectorAll("[data-sort]")) {
    const order = view.direction > 0 ? "ascending" : "descending";
    button.parentNode.setAttribute("aria-sort", button.dataset.sort === view.sort ? order : "none");
  }
}

function showExample(example) {
  view.chosen = example;
  if (!example) return byId("example").replaceChildren();
  const layers = html("div");
  const describe = (index) => layers.replaceChildren(...describePiece(example.pieces[index], words));
  const tokens = example.pieces.map((piece) =>
    html("span", { class: "rl-token", style: shade(pieceNats(piece)) }, words[piece.text]),
  );
  const verdict = example.wrong ? ["wrong", "Wrong."] : ["correct", "Correct."];
  const nodes = [
    html("p", { class: "rl-note" }, `Example ${example.id} · group ${example.group} · settling depth ${example.depth}`),
    html("p", { class: "rl-text" }, html("span", { class: "rl-prompt" }, example.prompt), ...tokens),
    html("p", {}, html("b", { class: verdict[0] }, verdict[1]), ` Emitted “${answer(example.emitted)}”, expected “${answer(example.expected)}”.`),
  ];
  if (example.cutAt) nodes.push(html("p", { class: "rl-note" }, `Only the first ${example.cutAt} tokens are shown.`));
  if (example.detector) nodes.push(html("p", {}, detectorText(example.detector)));
  byId("example").replaceChildren(...nodes, layers);
  if (tokens.length > 1) chooseAmong(tokens, describe)(0);
  else if (tokens.length) describe(0);
}

function showThreshold() {
  const stop = byId("threshold").value;
  const [kept, wrong, total] = [slider().kept[stop], slider().wrong[stop], slider().kept.at(-1)];
  const value = slider().thresholds[stop].toFixed(3);
  byId("threshold-value").textContent = value;
  byId("threshold").setAttribute("aria-valuetext", value);
  byId("kept-correct").style.width = `${(100 * (kept - wrong)) / total}%`;
  byId("kept-wrong").style.width = `${(100 * wrong) / total}%`;
  byId("kept").replaceChildren(
    html("b", {}, `${thousands(kept)} of ${thousands(total)} kept`),
    ` (${percent(kept / total)}), `,
    html("b", {}, `${thousands(wrong)} of them wrong`),
    ` (${percent(wrong / kept)}). With no threshold, ${percent(slider().wrong.at(-1) / total)} are wrong.`,
  );
  showList();
}

function resetSlider() {
  byId("threshold").max = slider().thresholds.length - 1;
  byId("threshold").value = slider().start;
  showThreshold();
}

byId("score").addEventListener("change", resetSlider);
byId("threshold").addEventListener("input", showThreshold);
byId("search").addEventListener("input", () => showList());
byId("previous").addEventListener("click", () => showList(view.page - 1));
byId("next").addEventListener("click", () => showList(view.page + 1));
byId("filter").addEventListener("change", () => {
  const direction = FILTER_ORDER[byId("filter").value];
  if (direction) Object.assign(view, { sort: "score", direction });
  showList();
});
for (const button of document.querySelectorAll("[data-sort]")) {
  button.addEventListener("click", () => {
    view.direction = view.sort === button.dataset.sort ? -view.direction : 1;
    view.sort = button.dataset.sort;
    showList();
  });
}
resetSlider();
