// A run's examples: the slider, and the list that can be searched, filtered and sorted.
// All that is shown follows from `view`, which the controls change and the address holds.

const ROWS = 15;
const byId = (id) => document.getElementById(id);
const { examples, sliders, words, ranked } = JSON.parse(byId("examples").dataset.examples);
const sortButtons = [...document.querySelectorAll("[data-sort]")];
const hasColumn = (name) => sortButtons.some((button) => button.dataset.sort === name);
const FIRST_VIEW = {
  score: ranked ? "detector" : sliders[0].name,
  stop: null, // where that score's slider starts
  search: "",
  filter: "all",
  sort: ranked ? "detector" : "id",
  order: ranked ? "descending" : "ascending",
  page: 0,
  example: null, // the first that is listed
  token: null,
};
const view = { ...FIRST_VIEW };
let [inPanel, save] = [undefined, () => {}];

const scoreIndex = () => sliders.findIndex((entry) => entry.name === view.score);
const slider = () => sliders[scoreIndex()];
const stop = () => view.stop ?? slider().start;
const scoreOf = (example) => example.scores[scoreIndex()];
const scoreText = (value) => ({ nats: twoPlaces, probability: percent })[slider().unit]?.(value) ?? fixed(value, 3);
const isKept = (example) => scoreOf(example) <= slider().thresholds[stop()];

const FILTERS = {
  all: () => true,
  correct: (example) => example.correct === true,
  wrong: (example) => example.correct === false,
  unlabelled: (example) => example.correct === null,
  confidentlyWrong: (example) => example.correct === false && isKept(example),
  unsureButRight: (example) => example.correct === true && !isKept(example),
  over: (example) => !isKept(example),
  flagged: (example) => example.detector?.[1] === true,
  cutOff: (example) => example.cutOff === true,
};
const FILTER_ORDER = { confidentlyWrong: "ascending", unsureButRight: "descending", over: "descending" }; // the most striking first

// Case, accents, the shapes of quotes and dashes, and white space make no difference to a search.
const folded = (text) =>
  text.replace(/[‘’‚ʼ′`´]/g, "'").replace(/[“”„«»]/g, '"').replace(/[‐-―−]/g, "-").normalize("NFKD").replace(/[\u0300-\u036f\s]/g, "").toLowerCase();

function searchable(example) {
  const { prompt, emitted, expected, group, thinking = "", turns = [], choices = [], samples = [] } = example;
  const others = [...turns.map(([, content]) => content), ...[...choices, ...samples].map((entry) => entry.text)];
  const answered = [prompt, example.asked ?? turns.at(-1)?.[1] ?? ""].flatMap((asked) => [asked + emitted, asked + expected]);
  return (example.searchable ??= [...answered, group, thinking, ...others].map(folded).join("\n"));
}

function sortKey(example) {
  if (view.sort === "score") return scoreOf(example);
  if (view.sort === "detector") return example.detector?.[0] ?? -1;
  return view.sort === "id" ? example.id : example[view.sort].trim().toLowerCase();
}

// The example of that number comes first. Then those with the whole phrase or, if none has it, with all its words.
function matching() {
  const direction = view.order === "ascending" ? 1 : -1;
  const sorted = examples
    .filter(FILTERS[view.filter])
    .map((example) => [sortKey(example), example])
    .sort(([a], [b]) => direction * ((a > b) - (a < b)))
    .map(([, example]) => example);
  const phrase = folded(view.search);
  if (!phrase) return sorted;
  const [, prefix, number] = phrase.replaceAll(",", "").match(/^(#|example)?(\d+)$/) ?? [];
  const numbered = sorted.filter((example) => example.id === Number(number));
  if (prefix && numbered.length) return numbered;
  const holding = (parts) => sorted.filter((example) => parts.every((part) => searchable(example).includes(part)));
  const whole = holding([phrase]);
  return [...new Set([...numbered, ...(whole.length ? whole : holding(view.search.split(/\s+/).map(folded)))])];
}

function clipped(text, keepEnd = false) {
  const characters = [...text];
  if (characters.length <= 90) return text;
  return keepEnd ? `…${characters.slice(-90).join("")}` : `${characters.slice(0, 90).join("")}…`;
}

function row(example) {
  const [probability, flagged] = example.detector ?? [];
  const [grade, sign] = mark(example);
  const node = html(
    "tr",
    { "aria-current": example === inPanel },
    html("td", { class: "number" }, example.id),
    html("td", {}, clipped(example.prompt, true)),
    html("td", { class: grade }, sign, clipped(answer(example.emitted))),
    hasColumn("expected") ? html("td", {}, clipped(example.expected)) : null,
    html("td", { class: "number", ...(scoreIndex() ? {} : { style: shade(scoreOf(example)) }) }, scoreText(scoreOf(example))),
    hasColumn("detector") ? html("td", { class: "number" }, example.detector ? `${flagged ? "⚑ " : ""}${percent(probability)}` : "–") : null,
  );
  function select() {
    for (const other of node.parentNode.children) other.setAttribute("aria-current", other === node);
    Object.assign(view, { example: example.id, token: null });
    showExample(example);
    save();
  }
  node.addEventListener("click", () => {
    select();
    if (byId("example").getBoundingClientRect().top > innerHeight - 100) byId("example").scrollIntoView({ block: "nearest" });
  });
  node.addEventListener("keydown", (event) => {
    if (!["Enter", " "].includes(plainKey(event))) return;
    event.preventDefault();
    select();
  });
  return node;
}

function showExample(example) {
  inPanel = example;
  if (!example) return byId("example").replaceChildren();
  const { nodes, tokens, layers } = describeExample(example, words);
  byId("example").replaceChildren(...nodes);
  if (!tokens.length) return;
  chooseAmong(tokens, (index, pinned) => {
    layers.replaceChildren(...describePiece(example.pieces[index], words));
    const token = pinned ? index : null;
    if (token === view.token) return;
    Object.assign(view, { example: example.id, token });
    save();
  })(...tokenNamed(view.token, tokens));
}

function showList() {
  const found = matching();
  view.page = Math.min(view.page, Math.max(0, Math.ceil(found.length / ROWS) - 1));
  const [start, end] = [view.page * ROWS, Math.min((view.page + 1) * ROWS, found.length)];
  const shown = found.slice(start, end);
  const chosen = shown.find((example) => example.id === view.example);
  if (!chosen) Object.assign(view, { example: null, token: null });
  showExample(chosen ?? shown[0]);
  const rows = shown.map(row);
  oneTabStop(rows, "ArrowUp", "ArrowDown")(shown.indexOf(inPanel));
  document.querySelector("#list tbody").replaceChildren(...rows);
  const none = byId("sample") ? "No example in this sample matches." : "No example matches.";
  byId("count").textContent = found.length ? `${thousands(start + 1)}–${thousands(end)} of ${thousands(found.length)}` : none;
  byId("previous").disabled = view.page === 0;
  byId("next").disabled = end >= found.length;
  for (const button of sortButtons) button.parentNode.setAttribute("aria-sort", button.dataset.sort === view.sort ? view.order : "none");
}

function showThreshold() {
  const columns = [slider().kept, slider().labelled, slider().wrong];
  const [kept, labelled, wrong] = columns.map((counts) => counts[stop()]);
  const [total, allLabelled, allWrong] = columns.map((counts) => counts.at(-1));
  const value = scoreText(slider().thresholds[stop()]);
  Object.assign(byId("threshold"), { max: slider().thresholds.length - 1, value: stop(), ariaValueText: value });
  byId("threshold-value").textContent = value;
  const shares = { correct: labelled - wrong, wrong, unlabelled: kept - labelled };
  for (const [name, count] of Object.entries(shares)) byId(`kept-${name}`).style.width = `${(100 * count) / total}%`;
  const among = allLabelled === total ? "of them" : `of the ${thousands(labelled)} with a label`;
  const errors = [
    ", ",
    html("b", {}, `${thousands(wrong)} ${among} wrong`),
    `${labelled ? ` (${percent(wrong / labelled)})` : ""}. With no threshold, ${percent(allWrong / allLabelled)} are wrong`,
  ];
  byId("kept").replaceChildren(html("b", {}, `${thousands(kept)} of ${thousands(total)} kept`), ` (${percent(kept / total)})`, ...(allLabelled ? errors : []), ".");
}

function show(change) {
  Object.assign(view, { page: 0 }, change);
  for (const name of ["score", "search", "filter"]) if (byId(name).value !== view[name]) byId(name).value = view[name];
  showThreshold();
  showList();
}

// An address may be of another run, or edited: what this page cannot show is left at its default.
function restore(params) {
  const among = (name, values) => (values.includes(params.get(name)) ? params.get(name) : FIRST_VIEW[name]);
  const offered = (name) => among(name, [...byId(name).options].map((option) => option.value));
  const whole = (name) => (/^\d+$/.test(params.get(name)) ? Number(params.get(name)) : FIRST_VIEW[name]);
  view.score = offered("score");
  show({
    stop: whole("stop") < slider().thresholds.length ? whole("stop") : null,
    search: params.get("search") ?? "",
    filter: offered("filter"),
    sort: among("sort", sortButtons.map((button) => button.dataset.sort)),
    order: among("order", ["ascending", "descending"]),
    page: whole("page"),
    example: whole("example"),
    token: whole("token"),
  });
}

function on(element, type, change) {
  element.addEventListener(type, () => {
    show(change());
    save();
  });
}

on(byId("score"), "change", () => ({ score: byId("score").value, stop: null }));
on(byId("search"), "input", () => ({ search: byId("search").value, example: null }));
on(byId("previous"), "click", () => ({ page: view.page - 1 }));
on(byId("next"), "click", () => ({ page: view.page + 1 }));
on(byId("filter"), "change", () => {
  const filter = byId("filter").value;
  return filter in FILTER_ORDER ? { filter, sort: "score", order: FILTER_ORDER[filter] } : { filter };
});
for (const button of sortButtons) {
  const sort = button.dataset.sort;
  on(button, "click", () => ({ sort, order: view.sort === sort && view.order === "ascending" ? "descending" : "ascending" }));
}
// Browsers limit how often the address may change, so a drag reaches it only where it rests.
let resting;
byId("threshold").addEventListener("input", () => {
  show({ stop: Number(byId("threshold").value) });
  clearTimeout(resting);
  resting = setTimeout(save, 150);
});
byId("threshold").addEventListener("change", () => save());

save = keepInAddress(() => Object.fromEntries(Object.entries(view).filter(([name, value]) => value !== FIRST_VIEW[name])), restore);
if (location.hash.includes("=") && performance.getEntriesByType("navigation")[0].type === "navigate") byId("examples").scrollIntoView();
