// A run's examples: the slider, and the list that can be searched, filtered and sorted.
// All that is shown follows from `view`, which the controls change and the address holds.

const ROWS_ON_A_PAGE = 15;
const byId = (id) => document.getElementById(id);
const { examples, sliders, words, byDetector } = JSON.parse(byId("examples").dataset.examples);
const sortButtons = [...document.querySelectorAll("[data-sort]")];
const columns = sortButtons.map((sortButton) => sortButton.dataset.sort);
const shortPrompt = promptShortener(examples.map((example) => example.prompt));
const examplePanel = new DetailPanel(byId("example"), "Back to the list");

const FIRST_VIEW = {
  score: byDetector ? "detector" : sliders[0].name,
  stop: null, // where that score's slider starts
  search: "",
  filter: "all",
  sort: byDetector ? "detector" : "id",
  order: byDetector ? "descending" : "ascending",
  page: 0,
  example: null, // the first that is listed
  token: null, // that is pinned
};
const view = { ...FIRST_VIEW };
let tokenChooser = null; // of the example in the panel
let saveView = () => {}; // nothing is saved while the address is first read

// The slider

const scoreIndex = () => sliders.findIndex((slider) => slider.name === view.score);
const currentSlider = () => sliders[scoreIndex()];
const currentStop = () => view.stop ?? currentSlider().start;
const currentThreshold = () => currentSlider().thresholds[currentStop()];
const scoreOf = (example) => example.scores[scoreIndex()];
const isKept = (example) => scoreOf(example) <= currentThreshold();

function scoreText(value) {
  const { unit } = currentSlider();
  if (unit === "nats") return natsText(value);
  if (unit === "probability") return percent(value);
  return fixed(value, 3);
}

function countsAt(stop) {
  const { kept, labelled, wrong } = currentSlider();
  return { answers: kept[stop], labelled: labelled[stop], wrong: wrong[stop] };
}

function showThreshold() {
  const lastStop = currentSlider().thresholds.length - 1;
  const kept = countsAt(currentStop());
  const all = countsAt(lastStop);
  const threshold = scoreText(currentThreshold());
  Object.assign(byId("threshold"), { max: lastStop, value: currentStop(), ariaValueText: threshold });
  byId("threshold-value").textContent = threshold;

  const bars = { correct: kept.labelled - kept.wrong, wrong: kept.wrong, unlabelled: kept.answers - kept.labelled };
  for (const [name, count] of Object.entries(bars)) byId(`kept-${name}`).style.width = `${(100 * count) / all.answers}%`;

  const sentence = byId("kept");
  sentence.replaceChildren(html("b", {}, `${thousands(kept.answers)} of ${thousands(all.answers)} kept`), ` (${percent(kept.answers / all.answers)})`);
  if (all.labelled) {
    const among = all.labelled === all.answers ? "of them" : `of the ${thousands(kept.labelled)} with a label`;
    sentence.append(", ", html("b", {}, `${thousands(kept.wrong)} ${among} wrong`));
    if (kept.labelled) sentence.append(` (${percent(kept.wrong / kept.labelled)})`);
    sentence.append(`. With no threshold, ${percent(all.wrong / all.labelled)} are wrong`);
  }
  sentence.append(".");
}

// Which examples are listed, and in which order

const FILTERS = {
  all: () => true,
  correct: (example) => example.correct === true,
  wrong: (example) => example.correct === false,
  unlabelled: (example) => example.correct === null,
  confidentlyWrong: (example) => example.correct === false && isKept(example),
  unsureButRight: (example) => example.correct === true && !isKept(example),
  over: (example) => !isKept(example),
  flagged: (example) => detectionOf(example).flagged === true,
  cutOff: (example) => example.cutOff === true,
};
// These filters sort by score, the most striking first.
const ORDER_OF_FILTER = { confidentlyWrong: "ascending", unsureButRight: "descending", over: "descending" };
const ALPHABET = new Intl.Collator("en", { numeric: true });

function detectionOf(example) {
  const [probability = null, flagged = null] = example.detector ?? [];
  return { probability, flagged };
}

function compareExamples(a, b) {
  if (view.sort === "id") return a.id - b.id;
  if (view.sort === "score") return scoreOf(a) - scoreOf(b);
  if (view.sort === "settles") return a.settles - b.settles;
  if (view.sort === "detector") return (detectionOf(a).probability ?? -1) - (detectionOf(b).probability ?? -1);
  return ALPHABET.compare(a[view.sort].trim(), b[view.sort].trim());
}

function matchingExamples() {
  const direction = view.order === "ascending" ? 1 : -1;
  const sorted = examples.filter(FILTERS[view.filter]).sort((a, b) => direction * compareExamples(a, b));
  return search(sorted, view.search);
}

// The list, and the chosen example beside it

function detectorCell(example) {
  const { probability, flagged } = detectionOf(example);
  if (probability === null) return html("td", { class: "number" }, "–");
  return html("td", { class: "number" }, flagged ? "⚑ " : null, percent(probability));
}

function rowOf(example, isChosen) {
  const grade = gradeOf(example);
  const { emitted, expected } = answersToCompare(example);
  const scoreCell = html("td", { class: "number" }, scoreText(scoreOf(example)));
  if (view.score === "cross_entropy") scoreCell.setAttribute("style", shade(scoreOf(example)));
  const row = html(
    "tr",
    { "aria-current": isChosen },
    html("td", { class: "number" }, example.id),
    html("td", {}, shortPrompt(example.prompt)),
    html("td", { class: grade.className }, grade.sign, shortened(emitted, 90)),
    columns.includes("expected") ? html("td", {}, shortened(expected, 90)) : null,
    scoreCell,
    columns.includes("detector") ? detectorCell(example) : null,
    isKept(example) ? html("td", { class: "number is-kept" }, "yes") : html("td", { class: "number not-kept" }, "no"),
    columns.includes("settles") ? html("td", { class: "number" }, Number(fixed(example.settles, 1))) : null,
  );

  function select() {
    for (const sibling of row.parentNode.children) sibling.setAttribute("aria-current", sibling === row);
    Object.assign(view, { example: example.id, token: null });
    showExample(example);
    saveView();
  }
  row.addEventListener("click", () => {
    select();
    examplePanel.revealFrom(row);
  });
  row.addEventListener("keydown", (event) => {
    if (!["Enter", " "].includes(plainKey(event))) return;
    event.preventDefault();
    select();
  });
  return row;
}

function showExample(example) {
  tokenChooser = null;
  examplePanel.clear();
  if (!example) return;
  const { nodes, tokenElements, layersElement } = describeExample(example, words);
  examplePanel.show(nodes);
  if (!tokenElements.length) return;

  const tokenPanel = new DetailPanel(layersElement, "Back to the answer");
  function showToken(index, pinned) {
    tokenPanel.show(describePiece(example.pieces[index], words));
    const token = pinned ? index : null;
    if (token === view.token) return;
    Object.assign(view, { example: example.id, token });
    saveView();
  }
  tokenChooser = new TokenChooser(tokenElements, showToken, (token) => tokenPanel.revealFrom(token));
  tokenChooser.restore(view.token);
}

function showList() {
  const matches = matchingExamples();
  const lastPage = Math.max(0, Math.ceil(matches.length / ROWS_ON_A_PAGE) - 1);
  view.page = Math.min(view.page, lastPage);
  const start = view.page * ROWS_ON_A_PAGE;
  const onPage = matches.slice(start, start + ROWS_ON_A_PAGE);

  let chosen = onPage.find((example) => example.id === view.example);
  if (!chosen) {
    Object.assign(view, { example: null, token: null });
    chosen = onPage[0];
  }
  showExample(chosen);
  const rows = onPage.map((example) => rowOf(example, example === chosen));
  const moveTabStop = oneTabStop(rows, "ArrowUp", "ArrowDown");
  moveTabStop(onPage.indexOf(chosen));
  document.querySelector("#list tbody").replaceChildren(...rows);

  if (matches.length) {
    byId("count").textContent = `${thousands(start + 1)}–${thousands(start + onPage.length)} of ${thousands(matches.length)}`;
  } else {
    byId("count").textContent = byId("sample") ? "No example in this sample matches." : "No example matches.";
  }
  byId("previous").disabled = view.page === 0;
  byId("next").disabled = view.page === lastPage;
  for (const sortButton of sortButtons) {
    sortButton.parentNode.setAttribute("aria-sort", sortButton.dataset.sort === view.sort ? view.order : "none");
  }
}

function showView(changes) {
  Object.assign(view, changes);
  for (const control of ["score", "search", "filter"]) {
    if (byId(control).value !== view[control]) byId(control).value = view[control];
  }
  showThreshold();
  showList();
}

// The controls and the address

function changeView(changes) {
  showView(changes);
  saveView();
}

function changedFromFirstView() {
  return Object.fromEntries(Object.entries(view).filter(([name, value]) => value !== FIRST_VIEW[name]));
}

// An address may be of another run, or edited: what this page cannot show is left at its default.
function restoreView(params) {
  const oneOf = (name, allowed) => (allowed.includes(params.get(name)) ? params.get(name) : FIRST_VIEW[name]);
  const optionsOf = (menu) => [...byId(menu).options].map((option) => option.value);
  view.score = oneOf("score", optionsOf("score"));
  const stop = wholeNumberIn(params, "stop");
  showView({
    stop: stop !== null && stop < currentSlider().thresholds.length ? stop : null,
    search: params.get("search") ?? "",
    filter: oneOf("filter", optionsOf("filter")),
    sort: oneOf("sort", columns),
    order: oneOf("order", ["ascending", "descending"]),
    page: wholeNumberIn(params, "page") ?? 0,
    example: wholeNumberIn(params, "example"),
    token: wholeNumberIn(params, "token"),
  });
}

byId("score").addEventListener("change", () => changeView({ score: byId("score").value, stop: null }));
byId("search").addEventListener("input", () => changeView({ search: byId("search").value, example: null, page: 0 }));
byId("previous").addEventListener("click", () => changeView({ page: view.page - 1 }));
byId("next").addEventListener("click", () => changeView({ page: view.page + 1 }));
byId("filter").addEventListener("change", () => {
  const filter = byId("filter").value;
  if (filter in ORDER_OF_FILTER) changeView({ filter, sort: "score", order: ORDER_OF_FILTER[filter], page: 0 });
  else changeView({ filter, page: 0 });
});
for (const sortButton of sortButtons) {
  sortButton.addEventListener("click", () => {
    const sort = sortButton.dataset.sort;
    const isAscending = view.sort === sort && view.order === "ascending";
    changeView({ sort, order: isAscending ? "descending" : "ascending", page: 0 });
  });
}
onEscape(() => tokenChooser?.release());

// Browsers limit how often the address may change, so a drag reaches it only where it rests.
const REST_MILLISECONDS = 150;
let restTimer = null;
byId("threshold").addEventListener("input", () => {
  showView({ stop: Number(byId("threshold").value) });
  clearTimeout(restTimer);
  restTimer = setTimeout(saveView, REST_MILLISECONDS);
});
byId("threshold").addEventListener("change", () => saveView());

for (const root of [document.querySelector("#list tbody"), byId("example")]) showHits(root, byId("search"));
saveView = keepInAddress(changedFromFirstView, restoreView);
if (Object.keys(changedFromFirstView()).length) {
  byId("examples").closest("details")?.setAttribute("open", "");
  if (isNewVisit()) byId("examples").scrollIntoView();
}
